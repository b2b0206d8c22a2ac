"""Dropout that acts in eval mode, because it is called as a function that ignores the mode."""

import ast
import linecache
import re
import warnings
import weakref
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from torch import nn
from torch.nn import functional as F

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.layers import MONTE_CARLO_CALLS
from detsan.sanitizer.recording.snapshot import RandomState
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.runtime.signals import suppress_own

_ATTENTION = "scaled_dot_product_attention"
_OPERATORS = (_ATTENTION, "dropout", "dropout_", "feature_dropout", "alpha_dropout")
_RATE_OF_ATTENTION = 4  # the position of dropout_p
_MAX_SEARCHES = 2  # calls of one model
_WHY = "This function does not know the model's mode, so the predictions depend on chance."
_FOR_ATTENTION = "Pass dropout_p=(p if self.training else 0.0)."
_FOR_DROPOUT = "Pass training=self.training, or use an nn.Dropout layer of the model."
_IF_NOT_MEANT = "Unless this is Monte Carlo dropout, pass training=self.training."
_MODE = re.compile(r"[\w.]*train\w*")  # such as self.training, of a module that eval() misses


@dataclass
class _Suspect:
    """A model that has drawn random numbers in eval mode."""

    batch: weakref.ref[Any] | None  # that of its first such call
    calls: int = 1  # on that batch
    has_left_batch: bool = False
    searches: int = 0
    found: PendingFinding | None = None


class DropoutCheck(Check):
    """Sees whether a call in eval mode moves torch's generators, and then searches the next call.

    So no operator is hooked in a model that draws nothing.
    """

    def init_state(self) -> None:
        self._suspects = weakref.WeakKeyDictionary[nn.Module, _Suspect | None]()  # None if cleared
        self._unreported: _Suspect | None = None  # it outlives its model
        self._hooks: dict[str, Any] = {}

    @sampled
    def on_forward(self, forward: Forward) -> None:
        self._unhook()
        if not _is_evaluation(forward) or not (suspect := self._suspects.get(forward.module)):
            return
        batch = self._batch_of(forward)
        suspect.has_left_batch |= suspect.batch is None or suspect.batch() is not batch
        suspect.calls += not suspect.has_left_batch
        if suspect.calls >= MONTE_CARLO_CALLS or suspect.searches == _MAX_SEARCHES:
            self._suspects[forward.module] = self._unreported = None
        elif suspect.found is None:
            suspect.searches += 1
            for name in _OPERATORS:
                hook = self._hooks[f"aten::{name}"] = partial(self._on_operator, suspect, name)
                self.engine.kernels.after(f"aten::{name}", hook)

    @sampled
    def on_output(self, forward: Forward, output: Any) -> None:
        self._unhook()
        if not _is_evaluation(forward):
            return
        model = forward.module
        if suspect := self._suspects.get(model):
            if suspect.has_left_batch and suspect.found:
                self._suspects[model] = None
                self._submit(suspect)
        elif model not in self._suspects and _has_drawn(forward.call.random):
            # Layers that the script has put back in training mode are meant to be random.
            is_meant = any(layer.training for layer in model.modules())
            batch = self._batch_of(forward)
            suspect = _Suspect(None if batch is None else weakref.ref(batch))
            self._suspects[model] = None if is_meant or internals.has_compiled_code() else suspect

    def finish(self) -> None:
        if self._unreported:
            self._submit(self._unreported)

    def _batch_of(self, forward: Forward) -> object | None:
        """The loader's batch or, with no loader, the call's first tensor."""
        served = self.engine.state.finder.batches.newest if forward.loader_pass else None
        return served or next(tensors_in((forward.args, forward.kwargs)), None)

    def _on_operator(
        self, suspect: _Suspect, name: str, operator: Operator, args: Arguments, result: Any
    ) -> None:
        is_attention, call = name == _ATTENTION, self.engine.state.calls.running
        rate = sum(args[_RATE_OF_ATTENTION:][:1]) if is_attention else args[1] * args[2]
        if not rate or call is None or call.is_training:
            return
        stack, found = stacks.capture(), suspect.found
        is_meant = not is_attention and _is_turned_on(stack)
        # On a CPU, attention calls dropout, whose hook then comes first.
        if (
            found is None
            or (is_attention and _is_same_line(found.stack, stack))
            or (found.finding.severity == "note" and not is_meant)
        ):
            finding = _finding(rate, is_attention, is_meant)
            step_info = self.engine.state.timeline.step_info()
            suspect.found, suspect.searches = PendingFinding(finding, stack, step_info=step_info), 0
            self._unreported = suspect

    def _unhook(self) -> None:
        while self._hooks:
            self.engine.kernels.remove(*self._hooks.popitem())

    def _submit(self, suspect: _Suspect) -> None:
        self._unreported = None
        if found := suspect.found:
            self.engine.submit(found)
        if not (found and found.finding.severity == "note"):
            self.pause_hooks()


def _finding(rate: float, is_attention: bool, is_meant: bool) -> Finding:
    if is_meant:
        message = f"dropout of {rate:g} is turned on by its caller while the model is in eval mode"
        why = "The predictions then depend on chance."
        return Finding("train-mode-in-evaluation", message, "note", why=why, help=_IF_NOT_MEANT)
    what = "attention dropout" if is_attention else "dropout"
    return Finding(
        "train-mode-in-evaluation",
        f"{what} of {rate:g} is applied although the model is in eval mode",
        why=_WHY,
        help=_FOR_ATTENTION if is_attention else _FOR_DROPOUT,
    )


def _is_turned_on(stack: stacks.Stack) -> bool:
    """Whether the call passes `training=True` or a flag of its own. The default is True as well."""
    callers = [place for place in stacks.resolve(stack) if place.file != F.__file__]
    with suppress_own(SyntaxError, ValueError, IndexError):
        file, line = callers[-1].file, callers[-1].line or 0
        flags = [
            [*call.args[2:3], *(k.value for k in call.keywords if k.arg in ("training", "train"))]
            for call in _dropout_calls("".join(linecache.getlines(file)))
            if call.lineno <= line <= (call.end_lineno or 0)
        ]
        return bool(flags) and all(f and not _MODE.fullmatch(ast.unparse(f[0])) for f in flags)
    return False


@lru_cache(maxsize=4)
def _dropout_calls(source: str) -> list[ast.Call]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has already warned of a bad escape
        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [c for c in calls if "dropout" in ast.unparse(c.func).rpartition(".")[2]]


def _is_evaluation(forward: Forward) -> bool:
    call = forward.call
    return forward.phase == "evaluation" and not (call.is_training or call.grad_enabled)


def _has_drawn(before: RandomState) -> bool:
    now = RandomState.now()
    pairs = zip((before.cpu, *before.devices), (now.cpu, *now.devices), strict=False)
    return not all(earlier.equal(later) for earlier, later in pairs)


def _is_same_line(one: stacks.Stack, other: stacks.Stack) -> bool:
    return stacks.place_of(one) == stacks.place_of(other)
