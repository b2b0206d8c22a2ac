"""Loss terms that a model returns and no backward pass reaches: replaced, detached or left out."""

import gc
import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Forward
from detsan.sanitizer.internals import Arguments, Node, Operator
from detsan.sanitizer.recording import graph, stacks
from detsan.sanitizer.recording.losses import Key, by_key, is_loss_key, is_term
from detsan.sanitizer.recording.timeline import LoaderPass

_TOTALS = ("loss", "total", "total_loss", "loss_total")
_NEGLIGIBLE = 1e-3  # of the loss
_REMEDY = "Sum the tensors that the model returned, not detached copies or Python numbers."

# The ways in which a script may drop a term's gradient, strongest evidence first.
_DETACHED, _COMPARED, _READ = range(3)
_USES = {
    **dict.fromkeys(["add.Tensor", "add_.Tensor", "mul.Tensor", "stack"], _DETACHED),
    **{f"{op}.{to}": _COMPARED for op in ("gt", "ge", "lt", "le") for to in ("Scalar", "Tensor")},
    "_local_scalar_dense": _READ,
}


class _Mark:
    """Lives in the metadata of a term's node, and so dies when the script drops that graph."""


@dataclass
class _Term:
    """A loss term. It holds neither the script's tensor nor its graph."""

    key: Key
    value: Tensor
    tensor: "weakref.ref[Tensor]"
    node_number: int | None  # None once a backward pass has reached it
    mark: "weakref.ref[_Mark] | None" = None
    lost_at: stacks.Stack | None = None  # where the script put a constant in its place
    weight: Tensor | None = None  # its factor in the scaled loss, where that is needed

    @property
    def name(self) -> str:
        if isinstance(self.key, int):
            return f"item {self.key} of the model's output"
        return self.key or "the model's loss"


@dataclass
class _Step:
    terms: list[_Term]
    loss: Tensor | None = None
    scaled: Tensor | None = None  # the loss given to backward, if a weighted sum of the terms
    backward: stacks.Stack = field(default_factory=list)


class _CurrentStep:
    step: _Step | None = None


class LossTermCheck(Check):
    """Follows each loss term that a model returns, to see whether a backward pass reaches it."""

    def start(self) -> None:
        self._left_out: set[Key] = set()
        self._replaces: dict[object, bool] = {}  # by a term's key and the code that dropped it
        # Recorded in the first steps. The key None holds the uses of a sum of terms.
        self._uses: dict[Key, tuple[int, stacks.Stack]] = {}
        self._hooks = {f"aten::{name}": partial(self._note_use, use) for name, use in _USES.items()}
        for name, hook in self._hooks.items():
            self.engine.kernels.after(name, hook)

    def after_warmup(self) -> None:
        for name, hook in self._hooks.items():
            self.engine.kernels.remove(name, hook)

    def on_output(self, forward: Forward, output: Any) -> None:
        if not forward.call.grad_enabled:
            return
        current = self.engine.state.scratch(_CurrentStep)
        if current.step and current.step.backward:
            self._end_step()
        terms = [self._follow(key, v, current) for key, v in by_key(output).items() if is_term(v)]
        # A single loss from a loss module does not replace the loss dict of an earlier detector.
        if len(terms) > 1 or (terms and (current.step is None or len(current.step.terms) == 1)):
            current.step = _Step(terms)

    def before_backward(self, backward: Backward) -> None:
        current, root = self.engine.state.scratch(_CurrentStep), backward.root
        step = current.step
        if step is None or root is None or backward.loss is None:
            current.step = None
            return
        reached: dict[Node, _Term] = {}
        wanted = {term.node_number for term in step.terms if term.node_number is not None}
        nodes = graph.find_all(root.grad_fn, wanted)
        for term in step.terms:
            term.mark = None
            if term.node_number in nodes:
                reached[nodes[term.node_number]], term.node_number = term, None
        if any(term.key in _TOTALS for term in reached.values()):
            step.terms = list(reached.values())  # the others are parts of it, only for logging
        step.loss, step.backward = backward.loss.detach(), backward.stack
        step.scaled = None
        if any(map(self._is_missed, step.terms)) and graph.is_weighted_sum(root.grad_fn, reached):
            step.scaled = root.detach()
            for node, term in reached.items():
                node.register_prehook(partial(_record_weight, weakref.ref(term)))

    def before_batch(self, loader_pass: LoaderPass) -> None:
        self._end_step()

    def finish(self) -> None:
        if self.engine.stopper.cause is None:
            self._end_step()

    def _follow(self, key: Key, value: Tensor, current: _CurrentStep) -> _Term:
        node: Node = value.grad_fn
        term = _Term(key, value.detach(), weakref.ref(value), internals.node_number(node))
        if isinstance(key, str):
            mark = node.metadata[_Mark, key] = _Mark()
            term.mark = weakref.ref(mark, partial(self._on_dropped, key, weakref.ref(current)))
        return term

    def _on_dropped(self, key: Key, current: "weakref.ref[_CurrentStep]", mark: object) -> None:
        """A term's graph is freed before any backward pass. Note if a constant took its place."""
        terms = step.terms if (known := current()) and (step := known.step) else []
        term = next((each for each in terms if each.mark is mark), None)
        if term and (stack := stacks.capture(1)):
            if (place := (key, stack[0])) not in self._replaces:
                self._replaces[place] = _has_constant_at(key, terms)
            term.lost_at = stack if self._replaces[place] else None

    def _end_step(self) -> None:
        """Report the terms that no backward pass has reached."""
        current = self.engine.state.scratch(_CurrentStep)
        step, current.step = current.step, None
        if step and step.loss is not None:
            for term in filter(self._is_missed, step.terms):
                self._explain(term, step, step.loss)

    def _is_missed(self, term: _Term) -> bool:
        is_reached = term.node_number is None
        return not is_reached and term.key not in self._left_out and is_loss_key(term.key)

    def _explain(self, term: _Term, step: _Step, loss: Tensor) -> None:
        use, place = self._uses.get(term.key) or self._uses.get(None) or (None, step.backward)
        total = sum(float(each.value) for each in step.terms)
        counted = math.isclose(float(loss), total, rel_tol=1e-4)
        counted &= float(term.value) > _NEGLIGIBLE * total
        if counted or use == _DETACHED:
            verb = "detached"
        elif term.lost_at or _holds_a_constant(step):
            verb = "replaced by a constant"
        else:
            self._left_out.add(term.key)
            if isinstance(term.key, str):
                message, remedy = (
                    f"{term.name} is left out of the loss",
                    "If you meant that, ignore this note.",
                )
                self.engine.report(
                    Finding("loss-clamped", message, "note", help=remedy), step.backward
                )
            return
        finding = Finding(
            "loss-clamped",
            f"{term.name} is {verb}, so it gives no gradient",
            certainty="proven" if verb == "detached" or term.lost_at else "likely",
            help=_REMEDY,
        )
        self.engine.report(finding, term.lost_at or place)

    def _note_use(self, use: int, operator: Operator, args: Arguments, result: Any) -> None:
        state = self.engine.state
        step = state.scratch(_CurrentStep).step
        if step is None or step.backward or state.is_busy:
            return
        if use == _DETACHED and not _joins_a_graph(args):
            return  # a running total, for the log
        for tensor in args[0] if isinstance(args[0], list) else args:
            if type(tensor) is Tensor and tensor.numel() == 1:
                self._note_use_of(tensor, use, step)

    def _note_use_of(self, tensor: Tensor, use: int, step: _Step) -> None:
        if use == _DETACHED and tensor.requires_grad:
            return
        keys = [term.key for term in step.terms if internals.is_alias(term.value, tensor)]
        for key in keys or [None] * (use != _DETACHED and tensor.requires_grad):
            if key not in self._uses or use < self._uses[key][0]:
                self._uses[key] = use, stacks.capture()


def _joins_a_graph(args: Arguments) -> bool:
    values = args[0] if isinstance(args[0], list) else args
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _has_constant_at(key: Key, terms: list[_Term]) -> bool:
    """Whether the script's dict of these terms now has a constant under the key. This is slow.

    A dict allows no weak reference, so it is found through the terms that it still holds.
    """
    alive = [tensor for term in terms if (tensor := term.tensor()) is not None]
    holders = gc.get_referrers(*alive) if alive else []
    return any(issubclass(type(h), dict) and _is_constant(dict.get(h, key)) for h in holders)


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.grad_fn)


def _holds_a_constant(step: _Step) -> bool:
    """Whether the loss is larger than the weighted sum of the terms that get a gradient."""
    if step.scaled is None:
        return False
    weighted = (float(t.weight) * float(t.value) for t in step.terms if t.weight is not None)
    loss = float(step.scaled)
    precision = _NEGLIGIBLE if step.scaled.element_size() > 2 else 0.05
    return loss - sum(weighted) > precision * abs(loss)


def _record_weight(term: "weakref.ref[_Term]", gradients: Any) -> None:
    if (known := term()) and gradients[0] is not None:
        known.weight = gradients[0].detach().sum()
