"""Autograd graphs that outlive their batch, and pile up."""

import gc
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer.checks.learning import variables
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Forward
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.recording.trees import tensors_in

_PILE = 24  # graphs: more than a window for smoothing the loss usually holds
_MIN_EPOCH = 8  # batches, for a total that is kept over one whole epoch
_OUTPUTS_MARKED = 16
_FIRST_BATCHES = (1, 32)  # of a pass, at which a count begins
_PATIENCE = 4  # steps without a call of the counted module
_NODES_SEARCHED = 20_000

_IN_EVALUATION = "Run validation under torch.no_grad(), and keep only loss.item() of each batch."


class _Mark:
    """Lives in the metadata of a graph's nodes, and so dies with the last of them."""


@dataclass
class _Pile:
    """Consecutive batches whose graphs are all still alive."""

    module: int
    is_training: bool
    stack: stacks.Stack
    position: int = -1
    marks: list[weakref.ref[_Mark]] = field(default_factory=list)
    holder: str | None = None  # the script's variable
    whole_pass: LoaderPass | None = None  # so far, all of its graphs are alive


class GraphCheck(Check):
    def start(self) -> None:
        self._pile: _Pile | None = None
        self._is_done = False

    def on_output(self, forward: Forward, output: Any) -> None:
        call, timeline = forward.call, self.engine.state.timeline
        if self._pile is None:
            current = timeline.current
            number = current.served if current and not current.exhausted else timeline.steps + 1
            if number not in _FIRST_BATCHES or self._is_done or not call.grad_enabled:
                return  # nearly every call leaves here
            self._pile = _Pile(id(forward.module), call.is_training, call.stack)
        self._add(self._pile, forward, output)

    def before_batch(self, loader_pass: LoaderPass) -> None:
        """A total that is reset in each epoch holds every graph just before the epoch ends."""
        if (pile := self._pile) and pile.whole_pass and pile.whole_pass.exhausted:
            self._close(pile)
        elif pile and len(pile.marks) >= _MIN_EPOCH:
            is_whole = len(pile.marks) == loader_pass.served and all(mark() for mark in pile.marks)
            pile.whole_pass = loader_pass if is_whole else None

    def on_fork(self) -> None:
        self._pile = None

    def finish(self) -> None:
        if self._pile:
            self._close(self._pile)

    def _add(self, pile: _Pile, forward: Forward, output: Any) -> None:
        timeline, totals = self.engine.state.timeline, self.engine.states.totals
        # Losses may be summed over batches for one backward pass, so training counts those passes.
        position = timeline.steps if pile.is_training else totals.batches
        is_same_kind = forward.call.grad_enabled and forward.call.is_training == pile.is_training
        if not all(mark() for mark in pile.marks[:-1]):
            self._close(pile)
        elif position != pile.position and is_same_kind and id(forward.module) == pile.module:
            self._mark(pile, output)
            pile.position = position
        elif position > pile.position + _PATIENCE:  # that module is no longer called
            self._close(pile)

    def _mark(self, pile: _Pile, output: Any) -> None:
        mark = _Mark()
        nodes: Iterator[Any] = (
            tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None
        )
        for node in islice(nodes, _OUTPUTS_MARKED):
            node.metadata[_Mark] = mark
        pile.marks.append(weakref.ref(mark))
        if len(pile.marks) == _MIN_EPOCH:
            pile.holder = _holder()
            if pile.holder is None and _is_garbage(pile):
                self._pile, self._is_done = None, True
        if len(pile.marks) > _PILE:
            self._report(pile, _PILE)

    def _close(self, pile: _Pile) -> None:
        self._pile = None
        whole = pile.whole_pass
        if whole and whole.exhausted and whole.served >= _MIN_EPOCH:
            self._report(pile, whole.served)

    def _report(self, pile: _Pile, count: int) -> None:
        self._pile, self._is_done = None, True
        message = f"the autograd graphs of {count} batches in a row are all still alive"
        if pile.holder:
            message += f", held by {pile.holder}"
        remedy = "" if pile.is_training else _IN_EVALUATION
        self.engine.report(Finding("graph-retained", message, help=remedy), pile.stack)


def _is_garbage(pile: _Pile) -> bool:
    """Whether only reference cycles held the graphs, which Python frees by itself."""
    if gc.isenabled():
        gc.collect()
    return not pile.marks[0]()


def _holder() -> str | None:
    """The name of a variable that is a list of marked tensors, or a long chain of their sums."""
    for scope in variables.scopes():
        for name, value in scope.items():
            values = dict.values(value) if issubclass(type(value), dict) else [value]
            if any(
                _count_marks(each) >= _MIN_EPOCH - 1 for each in islice(values, _OUTPUTS_MARKED)
            ):
                return name
    return None


def _count_marks(value: Any) -> int:
    items = islice(value, _PILE) if type(value) in (list, tuple, deque) else [value]
    waiting = deque(item.grad_fn for item in items if issubclass(type(item), Tensor))
    seen: set[Any] = set()
    marks = set()
    while waiting and len(seen) < _NODES_SEARCHED:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            if mark := node.metadata.get(_Mark):
                marks.add(mark)
            else:
                waiting += (child for child, _ in node.next_functions)
    return len(marks)
