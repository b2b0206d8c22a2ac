"""Which hooks of which checks are called."""

from collections.abc import Callable
from typing import Any

from detsan.sanitizer.engine.check import HOOKS, STEP_HOOKS, Check

Hook = Callable[..., Any]
Table = dict[str, tuple[Hook, ...]]  # by the hook's name, in the order of the checks


class Hooks:
    """Two tables that are made in advance, so that a hook that is not due costs nothing."""

    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.is_under_trainer = False
        self._paused: set[tuple[int, str]] = set()  # by the check's id and the hook's name
        self._overridden: dict[str, list[tuple[Check, Hook]]] = {name: [] for name in HOOKS}
        self.in_sampled_step: Table = dict.fromkeys(HOOKS, ())
        self.in_steady_step: Table = dict.fromkeys(HOOKS, ())

    def add(self, check: Check) -> None:
        self.checks.append(check)
        for name, hooks in self._overridden.items():
            if getattr(type(check), name) is not getattr(Check, name):
                hooks.append((check, getattr(check, name)))
                self._update(name)

    def set_paused(self, check: Check, hooks: tuple[Hook, ...], is_paused: bool) -> None:
        for name in [hook.__name__ for hook in hooks] or STEP_HOOKS:
            if ((key := (id(check), name)) in self._paused) != is_paused:
                (self._paused.add if is_paused else self._paused.discard)(key)
                self._update(name)

    def set_under_trainer(self, is_under_trainer: bool) -> None:
        self.is_under_trainer = is_under_trainer
        for name in HOOKS:
            self._update(name)

    def _update(self, name: str) -> None:
        hooks = self.in_sampled_step[name] = tuple(
            hook
            for check, hook in self._overridden[name]
            if (id(check), name) not in self._paused
            and (check.runs_under_trainer or not self.is_under_trainer or name not in STEP_HOOKS)
        )
        self.in_steady_step[name] = tuple(h for h in hooks if not hasattr(h, "is_sampled"))
