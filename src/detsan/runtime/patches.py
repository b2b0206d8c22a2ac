"""Monkey patches that can be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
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
        self.set(owner, name, functools.wraps(original)(make_wrapper(original)))


def _restore(owner: object, name: str, original: object, ours: object) -> None:
    # Keep a later patch by other code. It calls our wrapper, which does nothing after its session.
    if getattr(owner, name) is not ours:
        return
    if original is None:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
