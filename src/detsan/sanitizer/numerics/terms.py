"""Loss terms that give no gradient: capped, overwritten or detached.

Only the top of the autograd graph is walked, where scalars and stacks of scalars are combined.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals, stacks
from detsan.sanitizer.context import Context
from detsan.sanitizer.incident import Incident
from detsan.sanitizer.internals import Arguments, Node, Operator

_MOST_TERMS = 64
_CAPS = ("Clamp", "Minimum", "Fmin", "Hardtanh")
_OVERWRITES = ("Where", "IndexPut", "MaskedFill", "NanToNum")
_OPERATORS = [
    f"aten::{name}"
    for name in """clamp clamp_ clamp.Tensor clamp_max clamp_max_ minimum fmin hardtanh where.self
    index_put index_put_ masked_fill.Scalar masked_fill_.Scalar nan_to_num nan_to_num_""".split()
]


@dataclass
class _Term:
    """One entry of the dict of losses that a model returned."""

    name: str
    value: Tensor
    node: Node | None  # None once a backward pass has reached it
    alive: "weakref.ref[Tensor] | None" = None
    lost_at: stacks.Stack | None = None  # where the script let go of the tensor itself


@dataclass
class _Step:
    terms: list[_Term]
    returned: Any  # kept, so that a term dies only when it is taken out of its dict
    stack: stacks.Stack
    loss: Tensor | None = None
    constants: int = 0  # addends of the loss that have no gradient
    backward: stacks.Stack = field(default_factory=list)


class TermWatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sites: dict[int, stacks.Stack] = {}  # where each cap was made, by its node's number
        self._noting = self._has_caps = False
        self._blocked: list[tuple[int, str, Tensor]] = []  # node number, verb, flag
        self._step: _Step | None = None
        self._left_out: set[str] = set()

    def install(self) -> None:
        if not self._noting:
            self._noting = True
            for name in _OPERATORS:
                self._context.kernels.after(name, self._note_site)

    def narrow(self) -> None:
        if not self._has_caps:
            self._noting = False
            for name in _OPERATORS:
                self._context.kernels.remove(name, self._note_site)

    @property
    def awaits_verdict(self) -> bool:
        return bool(self._step and self._step.backward)

    def model_returned(self, output: Any, stack: stacks.Stack) -> None:
        if isinstance(output, tuple) and output:  # a loss, and then what is only logged
            output = output[0]
        if not isinstance(output, Mapping):
            output = {"": output}
        terms = []
        for name, value in output.items():
            if isinstance(value, Tensor) and value.grad_fn and value.numel() == 1:
                term = _Term(str(name), value.detach(), value.grad_fn)
                term.alive = weakref.ref(value, partial(_note_death, weakref.ref(term)))
                terms.append(term)
        # A lone loss module does not displace the dict of a detector that ran before it.
        if len(terms) > 1 or (terms and (self._step is None or len(self._step.terms) == 1)):
            self._step = _Step(terms, output, stack)

    def before_backward(self, loss: Tensor | None, unscaled: Tensor | None) -> None:
        if loss is None or unscaled is None:
            self._step = None
            return
        nodes: dict[Node, bool] = {}
        if loss.grad_fn:
            _holds_terms(loss.grad_fn, nodes)
        tops = [node for node, holds_terms in nodes.items() if holds_terms]
        for node in tops:
            if node.name().startswith((*_CAPS, *_OVERWRITES)) and _caps_a_term(node):
                self._has_caps = True
                self.install()
                node.register_hook(
                    partial(self._note_blocked, internals.node_number(node), *_limit(node))
                )
        if step := self._step:
            for term in step.terms:
                if term.node and (term.node in nodes or _leads_to(loss.grad_fn, term.node)):
                    term.node = None
                term.alive = None
            step.returned, step.loss, step.backward = None, unscaled.detach(), stacks.capture()
            if any(term.node for term in step.terms):
                step.constants = sum(map(_constant_addends, tops))

    def flags(self) -> list[Tensor]:
        """Scalars to read after the backward pass: whether each cap has stopped a gradient."""
        return [flag for _, _, flag in self._blocked]

    def after_backward(self, flags: Sequence[Any]) -> None:
        for (number, verb, _), blocked in zip(self._blocked, flags, strict=True):
            if blocked:
                finding = Finding("loss-clamped", f"a loss term is {verb}, so it gives no gradient")
                self._submit(finding, self._sites.get(number) or stacks.capture())
        self._blocked.clear()
        self._sites.clear()

    def step_ended(self) -> tuple[list[Tensor], stacks.Stack] | None:
        """Judge the terms that no backward pass reached. If none ran at all, return them."""
        step, self._step = self._step, None
        if step is None:
            return None
        if step.loss is None:
            return [term.value for term in step.terms], step.stack
        for term in step.terms:
            if term.node and "loss" in term.name.lower() and term.name not in self._left_out:
                self._judge_unreached(term, step, step.loss)
        return None

    def forget(self) -> None:
        self._step = None

    def _judge_unreached(self, term: _Term, step: _Step, loss: Tensor) -> None:
        total = sum(float(each.value) for each in step.terms)
        counted = (
            math.isclose(float(loss), total, rel_tol=1e-4) and float(term.value) > 1e-3 * total
        )
        if counted or step.constants > 1 or (term.lost_at and step.constants):
            verb = "overwritten" if term.lost_at and not counted else "detached"
            finding = Finding(
                "loss-clamped",
                f"{term.name} is {verb}, so it gives no gradient",
                certainty="proven" if counted or term.lost_at else "likely",
                help="Add up the tensors that the model returned, not copies or numbers.",
            )
        else:
            self._left_out.add(term.name)
            message = f"{term.name} is left out of the loss"
            finding = Finding(
                "loss-clamped", message, "note", help="If that is meant, all is well."
            )
        self._submit(finding, term.lost_at or step.backward)

    def _submit(self, finding: Finding, stack: stacks.Stack) -> None:
        self._context.reporter.submit(Incident(finding, stack))

    def _note_site(self, operator: Operator, args: Arguments, result: Any) -> None:
        if result.dim() <= 1 and result.numel() <= _MOST_TERMS and torch.is_grad_enabled():
            if len(self._sites) > 16 * _MOST_TERMS:
                self._sites.clear()
            self._sites.setdefault(internals.newest_node_number(), stacks.capture())

    def _note_blocked(
        self, number: int, verb: str, above: Tensor | None, inputs: Any, outputs: Any
    ) -> None:
        passed = next((gradient for gradient in inputs if gradient is not None), None)
        if passed is not None and outputs[0] is not None and passed.shape == outputs[0].shape:
            blocked = (passed == 0) & (outputs[0] != 0)
            self._blocked.append(
                (number, verb, (blocked if above is None else blocked & above).any())
            )


def _note_death(term: "weakref.ref[_Term]", _: object) -> None:
    if known := term():
        known.lost_at = stacks.capture()


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _holds_terms(node: Node, seen: dict[Node, bool], depth: int = 0) -> bool:
    """Whether the node made a scalar, or a short vector that was made of scalars only."""
    if node not in seen:
        shape = internals.shape_of(node)
        seen[node] = False
        if (
            shape is not None
            and math.prod(shape) <= _MOST_TERMS
            and len(shape) <= 1
            and depth < 200
        ):
            below = [_holds_terms(child, seen, depth + 1) for child in _children(node)]
            seen[node] = not shape or (bool(below) and all(below))
    return seen[node]


def _caps_a_term(node: Node) -> bool:
    """Not a hinge, a choice between two losses, or a bound on a learned scalar."""
    name, children = node.name(), _children(node)
    if len(children) != 1 or name.startswith("ClampMin"):
        return False
    if name.startswith("Clamp") and internals.saved_by(node, "max") is None:
        return False
    while children and not internals.shape_of(children[0]):
        children = _children(children[0])
    return bool(children)


def _limit(node: Node) -> tuple[str, Tensor | None]:
    """A word for what the node does, and for a clamp, which terms lie above it and not below."""
    if not node.name().startswith(_CAPS):
        return "overwritten", None
    highest = internals.saved_by(node, "max")
    if highest is None:
        return "capped", None
    shown = "" if isinstance(highest, Tensor) else f" at {highest:g}"
    return f"capped{shown}", internals.saved_by(node, "self").detach() > highest


def _leads_to(root: Node | None, wanted: Node) -> bool:
    """A node older than the wanted one cannot lead to it, which keeps the search short."""
    oldest, waiting, seen = internals.node_number(wanted), [root] if root else [], set()
    while waiting:
        node = waiting.pop()
        if node is wanted:
            return True
        if node not in seen and internals.node_number(node) >= oldest:
            seen.add(node)
            waiting += _children(node)
    return False


def _constant_addends(node: Node) -> int:
    """Python's sum starts from 0, which is one; so a constant in a stack counts double."""
    weight = {"Add": 1, "Sta": 2}.get(node.name()[:3], 0)
    return weight * sum(child is None for child, _ in node.next_functions)
