"""Loss terms that lose their gradient to a clamp, a minimum or an overwrite."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward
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
    given: Tensor | None  # the operator's input terms; None if it ran in place


@dataclass
class _Step:
    sites: dict[int, _Site] = field(default_factory=dict)  # by the number of the operator's node
    # For each cap: its site, a verb, and whether it has stopped a gradient.
    caps: list[tuple[_Site | None, str, Tensor]] = field(default_factory=list)


class LossClampCheck(Check):
    """Looks for a cap at the top of the loss's graph, and sees whether it stops a gradient."""

    covers = "loss terms that are capped"

    def start(self) -> None:
        internals.need_node_shapes()
        self._has_caps = self._is_recording = False
        self._start_recording_sites()

    def after_warmup(self) -> None:
        if not self._has_caps:
            self._is_recording = False
            self.pause_hooks(self.after_backward)
            for name in _OPERATORS:
                self.engine.kernels.remove(name, self._record_site)

    def before_backward(self, backward: Backward) -> None:
        state, root = self.engine.state, None if backward.root is None else backward.root.grad_fn
        # At every step: a script may apply its cap only when the loss is large.
        for node, holds_terms in graph.top_of(root).items():
            is_cap = holds_terms and node.name().startswith((*_CAPS, *_OVERWRITES))
            if is_cap and _caps_a_term(root, node):
                self._has_caps = True
                self._start_recording_sites()
                self._watch_gradient(node, state.scratch(_Step))

    def after_backward(self, backward: Backward) -> None:
        step = self.engine.state.scratch(_Step)
        caps, step.caps = step.caps, []
        step.sites.clear()

        def report(flags: Sequence[Any]) -> None:
            for (site, verb, _), is_blocked in zip(caps, flags, strict=True):
                if is_blocked:
                    message = f"a loss term is {verb}, so it gives no gradient"
                    stack = site.stack if site else backward.stack
                    self.engine.report(Finding("loss-clamped", message), stack)

        if caps:
            self.read([flag for _, _, flag in caps], report)

    def _start_recording_sites(self) -> None:
        if not self._is_recording:
            self._is_recording = True
            self.resume_hooks(self.after_backward)
            for name in _OPERATORS:
                self.engine.kernels.after(name, self._record_site)

    def _watch_gradient(self, node: Node, step: _Step) -> None:
        site = step.sites.get(internals.node_number(node))
        given = site.given if site else None
        if node.name().startswith(_CAPS):
            node.register_hook(partial(_record_cap, step, site, *_limit(node, site)))
        elif not graph.comes_from_nothing(node):
            # Replacing 0, as in where(count > 0, term, 0), or NaN loses no gradient.
            matters = None if given is None else (given != 0) & given.isfinite()
            node.register_hook(partial(_record_cap, step, site, "overwritten", matters))

    def _record_site(self, operator: Operator, args: Arguments, result: Any) -> None:
        if result.dim() <= 1 and result.numel() <= graph.MAX_TERMS and torch.is_grad_enabled():
            sites = self.engine.state.scratch(_Step).sites
            if len(sites) > 16 * graph.MAX_TERMS:
                sites.clear()
            terms = next((a for a in args if isinstance(a, Tensor) and a.requires_grad), None)
            kept = terms is not None and not internals.written_arguments(operator)
            site = _Site(stacks.capture(), terms.detach() if terms is not None and kept else None)
            sites.setdefault(internals.newest_node_number(), site)


def _record_cap(
    step: _Step, site: _Site | None, verb: str, matters: Tensor | None, inputs: Any, outputs: Any
) -> None:
    passed = next((gradient for gradient in inputs if gradient is not None), None)
    if passed is not None and outputs[0] is not None and passed.shape == outputs[0].shape:
        blocked = (passed == 0) & (outputs[0] != 0)
        if matters is not None and matters.shape == blocked.shape:
            blocked &= matters
        step.caps.append((site, verb, blocked.any()))


def _caps_a_term(root: Node | None, node: Node) -> bool:
    """Whether the node limits a whole loss term.

    False for a hinge, a choice between losses, a bound on a learned scalar, and a bound inside a
    term's formula.
    """
    name, below = node.name(), graph.children(node)
    if len(below) != 1 or name.startswith("ClampMin"):
        return False
    if name.startswith("Clamp") and internals.saved_by(node, "max") is None:
        return False
    number = internals.node_number(node)
    return graph.comes_from_tensors(below[0]) and bool(
        graph.find_all(root, [number], graph.addends)
    )


def _limit(node: Node, site: _Site | None) -> tuple[str, Tensor | None]:
    """A verb for the cap and, for a clamp, which terms lie above its maximum."""
    highest = internals.saved_by(node, "max")
    if highest is None:
        return "capped", None
    shown = "" if isinstance(highest, Tensor) else f" at {highest:g}"
    given = site.given if site and site.given is not None else internals.saved_by(node, "self")
    return f"capped{shown}", None if given is None else given.detach() > highest
