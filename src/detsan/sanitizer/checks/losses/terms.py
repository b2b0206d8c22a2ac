"""Loss terms that a model returns and no backward pass reaches: replaced, detached or left out."""

import math
import re
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.internals import Arguments, Node, Operator
from detsan.sanitizer.recording import graph, stacks

_LOSS_NAME = re.compile(r"loss|classification|regression|ctrness", re.IGNORECASE)
_TOTALS = ("loss", "total", "total_loss", "loss_total")
_NEGLIGIBLE = 1e-3  # of the loss
_REMEDY = "Add up the tensors that the model returned, not copies or numbers."

# How a script may cut a term off, the most telling first.
_DETACHED, _COMPARED, _READ = range(3)
_USES = {
    **dict.fromkeys(["add.Tensor", "add_.Tensor", "mul.Tensor", "stack"], _DETACHED),
    **{f"{op}.{to}": _COMPARED for op in ("gt", "ge", "lt", "le") for to in ("Scalar", "Tensor")},
    "_local_scalar_dense": _READ,
}

Key = str | int | None  # in the model's dict or tuple; None for a loss that it returns alone


@dataclass
class _Term:
    key: Key
    value: Tensor
    node: Node | None  # None once a backward pass has reached it
    alive: "weakref.ref[Tensor] | None" = None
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
    returned: Mapping[Any, Any]  # kept, so that a term dies only when it is taken out of its dict
    stack: stacks.Stack
    loss: Tensor | None = None
    scaled: Tensor | None = None  # the loss that went backward, if it is a weighted sum of terms
    backward: stacks.Stack = field(default_factory=list)


class LossTermCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._step: _Step | None = None
        self._left_out: set[Key] = set()
        # Learned in the first steps. Under None are the uses of a sum of terms too.
        self._uses: dict[Key, tuple[int, stacks.Stack]] = {}
        self._hooks = {f"aten::{name}": partial(self._note_use, use) for name, use in _USES.items()}

    def install(self) -> None:
        for name, hook in self._hooks.items():
            self._context.kernels.after(name, hook)

    def narrow(self) -> None:
        for name, hook in self._hooks.items():
            self._context.kernels.remove(name, hook)

    @property
    def is_idle(self) -> bool:
        return self._step is None

    @property
    def awaits_verdict(self) -> bool:
        return bool(self._step and self._step.backward)

    def model_returned(self, output: Any, stack: stacks.Stack) -> None:
        returned, terms = _by_key(output), []
        for key, value in returned.items():
            if isinstance(value, Tensor) and value.grad_fn and value.numel() == 1:
                term = _Term(key, value.detach(), value.grad_fn)
                term.alive = weakref.ref(value, partial(_note_death, weakref.ref(term)))
                terms.append(term)
        # A lone loss module does not displace the dict of a detector that ran before it.
        if len(terms) > 1 or (terms and (self._step is None or len(self._step.terms) == 1)):
            self._step = _Step(terms, returned, stack)

    def before_backward(
        self, loss: Tensor | None, unscaled: Tensor | None, near: Collection[Node]
    ) -> None:
        """`near` holds nodes that the loss is known to lead to."""
        step = self._step
        if step is None or loss is None or unscaled is None:
            self._step = None
            return
        reached: dict[Node, _Term] = {}
        for term in step.terms:
            term.alive = None
            if term.node and (term.node in near or graph.leads_to(loss.grad_fn, term.node)):
                reached[term.node], term.node = term, None
            elif term.lost_at and not _is_constant(step.returned.get(term.key)):
                term.lost_at = None  # only taken out
        if any(term.key in _TOTALS for term in reached.values()):
            step.terms = list(reached.values())  # the others are its parts, for the log
        step.returned, step.loss, step.backward = {}, unscaled.detach(), stacks.capture()
        step.scaled = None
        if any(map(self._is_missed, step.terms)) and graph.is_weighted_sum(loss.grad_fn, reached):
            step.scaled = loss.detach()
            for node, term in reached.items():
                node.register_prehook(partial(_note_weight, weakref.ref(term)))

    def step_ended(self) -> tuple[list[Tensor], stacks.Stack] | None:
        """Judge the terms that no backward pass reached. If none ran at all, return them."""
        step, self._step = self._step, None
        if step is None:
            return None
        if step.loss is None:
            return [term.value for term in step.terms], step.stack
        for term in filter(self._is_missed, step.terms):
            self._judge(term, step, step.loss)
        return None

    def forget(self) -> None:
        self._step = None

    def _is_missed(self, term: _Term) -> bool:
        return bool(term.node) and term.key not in self._left_out and is_loss_key(term.key)

    def _judge(self, term: _Term, step: _Step, loss: Tensor) -> None:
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
                    "If that is meant, all is well.",
                )
                self._submit(Finding("loss-clamped", message, "note", help=remedy), step.backward)
            return
        finding = Finding(
            "loss-clamped",
            f"{term.name} is {verb}, so it gives no gradient",
            certainty="proven" if verb == "detached" or term.lost_at else "likely",
            help=_REMEDY,
        )
        self._submit(finding, term.lost_at or place)

    def _submit(self, finding: Finding, stack: stacks.Stack) -> None:
        self._context.reporter.submit(PendingFinding(finding, stack))

    def _note_use(self, use: int, operator: Operator, args: Arguments, result: Any) -> None:
        step, context = self._step, self._context
        if step is None or step.backward or context.calls.running or not context.watching:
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


def is_loss_key(key: Key) -> bool:
    """A dict may hold measures too, which are told apart by name."""
    return not isinstance(key, str) or bool(_LOSS_NAME.search(key))


def losses_in(output: Any) -> list[Tensor]:
    """The scalars of a model's output that are losses, by their place or their name."""
    values = (value for key, value in _by_key(output).items() if is_loss_key(key))
    return [v for v in values if isinstance(v, Tensor) and v.dim() == 0 and v.is_floating_point()]


def _by_key(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, list | tuple) and output:
        if isinstance(output[0], Tensor):
            return dict(enumerate(output))
        output = output[0] if isinstance(output, tuple) else None  # losses, and then detections
    return output if isinstance(output, Mapping) else {None: output}


def _joins_a_graph(args: Arguments) -> bool:
    values = args[0] if isinstance(args[0], list) else args
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and not value.grad_fn)


def _holds_a_constant(step: _Step) -> bool:
    """Whether the loss is more than the terms that it does reach account for."""
    if step.scaled is None:
        return False
    weighted = (float(t.weight) * float(t.value) for t in step.terms if t.weight is not None)
    loss = float(step.scaled)
    precision = _NEGLIGIBLE if step.scaled.element_size() > 2 else 0.05
    return loss - sum(weighted) > precision * abs(loss)


def _note_death(term: "weakref.ref[_Term]", _: object) -> None:
    if known := term():
        known.lost_at = stacks.capture()


def _note_weight(term: "weakref.ref[_Term]", gradients: Any) -> None:
    if (known := term()) and gradients[0] is not None:
        known.weight = gradients[0].detach().sum()
