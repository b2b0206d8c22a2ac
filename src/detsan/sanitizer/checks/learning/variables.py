"""Reading the variables of the running training loop, without keeping them alive."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from detsan.sanitizer.recording import stacks

_USES_SNAPSHOT = {"locals", "vars", "exec", "eval"}


def scopes() -> Iterator[dict[str, Any]]:
    """For each frame of the script and its libraries, innermost first: its variables.

    The attributes of those variables are included, under names such as `self.epoch`.
    """
    for frame in filter(stacks.is_foreign, stacks.live_frames()):
        variables = _locals(frame)
        scope = {str(name): value for name, value in variables.items()}
        for name, value in variables.items():
            scope |= {f"{name}.{key}": item for key, item in attributes(value).items()}
        yield scope


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes and submodules. This runs none of its code."""
    if issubclass(type(value), ModuleType | FunctionType | type | Tensor):
        return {}
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}
    submodules = found.get("_modules")
    return found | submodules if isinstance(submodules, dict) else found


def _locals(frame: FrameType) -> dict[str, Any]:
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Older Pythons store a snapshot in the frame, which would keep this step's tensors alive.
    if not _USES_SNAPSHOT.isdisjoint(frame.f_code.co_names):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    snapshot.clear()
    return variables
