"""Telling the user's code from libraries and from our own."""

import os
import sysconfig
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from detsan.findings import Location

Owner = Literal["user", "library", "runtime", "sanitizer"]

_PACKAGE = Path(__file__).parent.parent
_SANITIZER = tuple(
    f"{_PACKAGE / name}{os.sep}" for name in ("sanitizer", "adapters", "runtime", "api")
)
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@cache
def owner_of(file: str) -> Owner:
    """Python and torch are the runtime: they are on every stack, and never tell anything."""
    if file.startswith(_SANITIZER):
        return "sanitizer"
    for folder, package in pairwise(Path(file).parts):
        if folder in _INSTALL_FOLDERS:
            return "runtime" if package == "torch" else "library"
    if file.startswith(f"{_PACKAGE}{os.sep}"):
        return "library"
    if file.startswith(("<frozen", "<eval_with_key", f"{sysconfig.get_path('stdlib')}{os.sep}")):
        return "runtime"
    is_console_script = Path(file).parent.name == "bin" and not Path(file).suffix
    return "runtime" if is_console_script else "user"


def choose_location(stack: Sequence[Location]) -> tuple[Location | None, Location | None]:
    """The user's innermost frame, and the innermost library frame that it led to, if any.

    With no user frame, as under a framework's own command, the library frame comes first.
    """
    library = None
    for place in reversed(stack):
        owner = owner_of(place.file)
        if owner == "user":
            return place, library
        if owner == "library" and library is None:
            library = place
    return library, None
