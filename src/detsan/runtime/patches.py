"""Monkey patches that can be undone."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

Function = Callable[..., Any]


class Patches(ExitStack):
    def set(self, owner: object, name: str, value: object) -> None:
        original = getattr(owner, name)
        inherited = name not in vars(owner)
        setattr(owner, name, value)
        self.callback(_restore, owner, name, None if inherited else original, value)

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        wrapper: Any = functools.wraps(original)(make_wrapper(original))
        # Registries that build objects from a config use `getfullargspec`, which does not unwrap.
        if inspect.isfunction(original) and not hasattr(original, "__wrapped__"):
            with suppress(NameError):  # from annotations, since Python 3.14
                wrapper.__signature__ = inspect.signature(original)
        self.set(owner, name, wrapper)


def _restore(owner: object, name: str, original: object, ours: object) -> None:
    # Keep a later patch by other code. It calls our wrapper, which does nothing after its session.
    if getattr(owner, name) is not ours:
        return
    if original is None:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
