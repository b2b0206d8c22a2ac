"""Who owns a source file, and the comments with which the user's files suppress findings."""

import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from detsan.findings import Location
from detsan.findings.policy import matches

Owner = Literal["user", "library", "runtime", "sanitizer"]

_PACKAGE = Path(__file__).parents[2]
_SANITIZER = tuple(f"{_PACKAGE / name}{os.sep}" for name in ("sanitizer", "detection", "api"))
INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@cache
def owner_of(file: str) -> Owner:
    """Return the owner of a file. Python and torch are the "runtime", which is on every stack."""
    if file.startswith(_SANITIZER):
        return "sanitizer"
    for folder, package in pairwise(Path(file).parts):
        if folder in INSTALL_FOLDERS:
            return "runtime" if package == "torch" else "library"
    if file.startswith(f"{_PACKAGE}{os.sep}"):
        return "library"
    if file.startswith(("<frozen", "<eval_with_key", f"{sysconfig.get_path('stdlib')}{os.sep}")):
        return "runtime"
    return "runtime" if _is_console_script(Path(file)) else "user"


def _is_console_script(file: Path) -> bool:
    r"""Whether an installer wrote it: bin/NAME, or on Windows Scripts\NAME.exe\__main__.py.

    Conda writes Scripts\NAME-script.py.
    """
    if file.parent.suffix.lower() == ".exe":
        return file.name == "__main__.py"
    if file.parent.name == "Scripts":
        return file.name.endswith("-script.py")
    return file.parent.name == "bin" and not file.suffix


def choose_location(stack: Sequence[Location]) -> tuple[Location | None, Location | None]:
    """Return the user's innermost frame, and the innermost library frame that it called, if any.

    With no user frame, as under a framework's own command, the library frame is the location.
    """
    library = None
    for place in reversed(stack):
        owner = owner_of(place.file)
        if owner == "user":
            return place, library
        if owner == "library" and library is None:
            library = place
    return library, None


_SUPPRESSION = re.compile(r"#\s*detsan:\s*ignore\b(?:\[([^\]]*)\])?")


def is_suppressed(rule: str, location: Location | None) -> bool:
    line = linecache.getline(location.file, location.line or 0) if location else ""
    comment = _SUPPRESSION.search(line)
    if comment is None:
        return False
    selectors = (comment[1] or "").replace(",", " ").split()
    return not selectors or any(matches(selector, rule) for selector in selectors)
