"""Loss terms whose gradient an operator stops: a clamp, a minimum, or a write over them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.internals import Arguments, Node, Operator
from detsan.sanitizer.recording import graph, stacks

_CAPS = ("Clamp", "Minimum", "Fmin", "Hardtanh")
_OVERWRITES = ("Where", "IndexPut", "MaskedFill", "NanToNum")
_OPERATORS = [
    f"aten::{name}"
    for name in """clamp clamp_ clamp.Tensor clamp_max clamp_max_ minimum fmin hardtanh where.self
    index_put index_put_ masked_fill.Scalar masked_fill_.Scalar nan_to_num nan_to_num_""".split()
]


@dataclass
class _Site:
    stack: stacks.Stack
    given: Tensor | None  # the terms as they went in, unless the operator wrote over them


class LossClampCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sites: dict[int, _Site] = {}  # by the number of the operator's node
        self._noting = self._has_caps = False
        self._blocked: list[tuple[_Site | None, str, Tensor]] = []  # with a verb and a flag

    def install(self) -> None:
        if not self._noting:
            internals.need_node_shapes()
            self._noting = True
            for name in _OPERATORS:
                self._context.kernels.after(name, self._note_site)

    def narrow(self) -> None:
        if not self._has_caps:
            self._noting = False
            for name in _OPERATORS:
                self._context.kernels.remove(name, self._note_site)

    def before_backward(self, root: Node | None, tops: Iterable[Node]) -> None:
        for node in tops:
            if node.name().startswith((*_CAPS, *_OVERWRITES)) and _caps_a_term(root, node):
                self._has_caps = True
                self.install()
                site = self._sites.get(internals.node_number(node))
                if node.name().startswith(_CAPS):
                    node.register_hook(partial(self._note_blocked, site, *_limit(node)))
                elif not graph.comes_from_nothing(node):
                    # A term of 0 that is replaced, as in where(count > 0, term, 0), loses nothing.
                    matters = None if site is None or site.given is None else site.given != 0
                    node.register_hook(partial(self._note_blocked, site, "overwritten", matters))

    def flags(self) -> list[Tensor]:
        """Scalars to read after the backward pass: whether each cap has stopped a gradient."""
        return [flag for _, _, flag in self._blocked]

    def after_backward(self, flags: Sequence[Any]) -> None:
        noted, self._blocked = self._blocked, []
        self._sites.clear()
        for (site, verb, _), blocked in zip(noted, flags, strict=True):
            if blocked:
                finding = Finding("loss-clamped", f"a loss term is {verb}, so it gives no gradient")
                stack = site.stack if site else stacks.capture()
                self._context.reporter.submit(PendingFinding(finding, stack))

    def _note_site(self, operator: Operator, args: Arguments, result: Any) -> None:
        if result.dim() <= 1 and result.numel() <= graph.MAX_TERMS and torch.is_grad_enabled():
            if len(self._sites) > 16 * graph.MAX_TERMS:
                self._sites.clear()
            terms = next((a for a in args if isinstance(a, Tensor) and a.requires_grad), None)
            kept = terms is not None and not internals.written_arguments(operator)
            site = _Site(stacks.capture(), terms.detach() if terms is not None and kept else None)
            self._sites.setdefault(internals.newest_node_number(), site)

    def _note_blocked(
        self, site: _Site | None, verb: str, matters: Tensor | None, inputs: Any, outputs: Any
    ) -> None:
        passed = next((gradient for gradient in inputs if gradient is not None), None)
        if passed is not None and outputs[0] is not None and passed.shape == outputs[0].shape:
            blocked = (passed == 0) & (outputs[0] != 0)
            if matters is not None and matters.shape == blocked.shape:
                blocked &= matters
            self._blocked.append((site, verb, blocked.any()))


def _caps_a_term(root: Node | None, node: Node) -> bool:
    """Not a hinge, a choice between two losses, or a bound on a learned scalar or in a formula."""
    name, below = node.name(), graph.children(node)
    if len(below) != 1 or name.startswith("ClampMin"):
        return False
    if name.startswith("Clamp") and internals.saved_by(node, "max") is None:
        return False
    return graph.comes_from_tensors(below[0]) and graph.leads_to(root, node, graph.addends)


def _limit(node: Node) -> tuple[str, Tensor | None]:
    """Words for the cap, and for a clamp, which terms lie above it and not below."""
    highest = internals.saved_by(node, "max")
    if highest is None:
        return "capped", None
    shown = "" if isinstance(highest, Tensor) else f" at {highest:g}"
    return f"capped{shown}", internals.saved_by(node, "self").detach() > highest
