"""Reading the variables of the running training loop, without keeping them alive."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from detsan.sanitizer.recording import stacks


def scopes() -> Iterator[dict[str, Any]]:
    """For each frame of the script and its libraries, innermost first: its variables.

    The attributes of those variables are included, under names such as `self.epoch`.
    """
    for frame in filter(stacks.is_foreign, stacks.live_frames()):
        variables = stacks.variables_of(frame)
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
