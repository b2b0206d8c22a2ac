"""Where in the script something is scored or reported."""

import sys
import traceback

from detsan.findings import Location
from detsan.sanitizer.runtime.ownership import owner_of

Site = tuple[Location, ...]  # a call stack, outermost first


def current_site() -> Site:
    """Return the call stack, without the frames of detsan."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    return tuple(
        Location.in_code(code, line)
        for code, line in reversed(frames)
        if owner_of(code.co_filename) != "sanitizer"
    )
