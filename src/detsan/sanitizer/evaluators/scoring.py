"""One use of an evaluator, in the form that is common to all of them."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from detsan.detection.adapters.limits import Limit
from detsan.detection.scoring import Evaluation
from detsan.findings import Finding, Location
from detsan.sanitizer.runtime.ownership import owner_of

Site = tuple[Location, ...]  # a call stack, outermost first

MAX_COUNTED = 5000  # images whose objects are counted


@dataclass
class Scoring:
    sample: Evaluation  # of at most MAX_IMAGES images
    site: Site  # of the evaluator's call. Each site has its own history
    given_at: Site = ()  # where the predictions were handed over, if that was elsewhere
    # For each image, in the sample or not.
    object_counts: list[int] = field(default_factory=list)
    detection_counts: list[int] = field(default_factory=list)
    limit: Limit | None = None  # the evaluator's own
    limited_counts: list[int] = field(default_factory=list)  # objects, as that limit groups them
    # All images, if the predictions came apart from the ground truth and so may miss some.
    whole: Callable[[], Evaluation] | None = None
    # Drops or weakens a finding about the sample's boxes, where they prove less than usual.
    qualify: Callable[[Finding], Finding | None] = lambda finding: finding


def current_site() -> Site:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1))]
    return tuple(
        Location(code.co_filename, line, code.co_name)
        for code, line in reversed(frames)
        if owner_of(code.co_filename) != "sanitizer"
    )
