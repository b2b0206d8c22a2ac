"""Deciding which samples are guilty, and saying plainly when none is or when we cannot tell."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from detsan.findings import Sample
from detsan.sanitizer.calls import Call, NotRepeatableError
from detsan.sanitizer.samples.batches import Batch, Batches
from detsan.sanitizer.samples.blame import Blame
from detsan.sanitizer.samples.layout import Layout
from detsan.sanitizer.samples.naming import SampleNames
from detsan.sanitizer.snapshot import Snapshot
from detsan.sanitizer.timeline import Timeline

_MOST_RERUNS = 64

Fails = Callable[[Any], bool]  # runs the call on these inputs: does the fault come back?


class SampleFinder:
    def __init__(self, timeline: Timeline) -> None:
        self.batches = Batches()
        self.names = SampleNames()
        self._timeline = timeline

    def layouts(self, call: Call | None) -> list[Layout]:
        """The call's inputs, and then their batch, which may hold targets that it never got."""
        layouts = [self._layout_of(call)] if call else []
        batch = self.batch_of(call)
        return [
            layout for layout in (*layouts, *([batch.layout()] if batch else [])) if layout.size
        ]

    def batch_of(self, call: Call | None) -> Batch | None:
        layout = self._layout_of(call) if call else None
        if layout and layout.size:
            found = self.batches.find(layout.tensors_of(0), 0, layout.size)
            return found[0] if found else self.batches.newest
        return self.batches.newest

    def guilty(self, layout: Layout, positions: Iterable[int], method: str) -> Blame:
        """Blame the samples at these positions of a layout."""
        tensors = {position: layout.tensors_of(position) for position in sorted(positions)}
        blame = self.holding(tensors, layout.size)
        return replace(blame, evidence={"blamed_by": method})

    def holding(self, tensors: dict[int, list[Tensor]], size: int) -> Blame:
        """Blame the samples that these tensors came from; they are keyed by position."""
        samples, batch = [], None
        for position, own in tensors.items():
            if found := self.batches.find(own, position, size):
                batch, place = found
                samples.append(
                    self.names.name(batch.loader_pass.loader.dataset, batch.keys[place], place)
                )
            else:
                samples.append(Sample(position=position))
        if not samples:
            return self._about(self.batches.newest)
        first = next(iter(tensors.values()))
        return replace(self._about(batch), samples=tuple(samples), evidence={}, tensors=first)

    def nobody(self, batch: Batch | None, reason: str) -> Blame:
        blame = self._about(batch)
        return replace(blame, notes=(f"No sample is at fault: {reason}.",))

    def unknown(self, batch: Batch | None) -> Blame:
        blame = self._about(batch)
        if batch is None:
            return blame
        members = ", ".join(
            str(replace(s, position=None, file=None)) for s in self._members(batch)[:8]
        )
        more = ", ..." if len(batch.keys) > 8 else ""
        note = f"detsan cannot tell whether a sample is at fault. The batch held {members}{more}."
        return replace(blame, notes=(note,))

    def by_evidence(
        self, call: Call | None, owners: Callable[[Layout], set[int]], method: str
    ) -> Blame | None:
        """Blame the samples that `owners` finds in the call's inputs, or else in its batch."""
        for layout in self.layouts(call):
            if positions := owners(layout):
                return self.guilty(layout, positions, method)
        return None

    def by_rerunning(self, call: Call, fails: Fails) -> Blame | None:
        """Run the call with each sample in turn in every place. None if that settles nothing."""
        layout = self._layout_of(call)
        if not 0 < layout.size <= _MOST_RERUNS or not call.inputs.intact:
            return None
        batch = self.batch_of(call)
        try:
            if not fails(call.inputs.fresh()):
                return None
            if layout.size == 1:
                # One sample cannot be compared with another, but with the batches that passed.
                passed = batch is not None and batch.number > 0
                return self.guilty(layout, [0], "being alone in its batch") if passed else None
            positions = [
                position
                for position in range(layout.size)
                if fails(Snapshot(layout.filled_with(position)).fresh())
            ]
        except NotRepeatableError:
            return None
        if len(positions) < layout.size:
            return (
                self.guilty(layout, positions, "running each sample alone") if positions else None
            )
        if layout.has_strays:  # they were the same in every run, and may hold the fault
            return None
        return self.nobody(batch, "it fails with any one sample of the batch in every place")

    def _layout_of(self, call: Call) -> Layout:
        """A loss module gets no images to count, so it goes by the size of the newest batch."""
        layout, newest = Layout(call.inputs.tree), self.batches.newest
        if layout.size or newest is None:
            return layout
        return Layout(call.inputs.tree, len(newest.keys))

    def _about(self, batch: Batch | None) -> Blame:
        if batch is None:
            return Blame()
        members = [vars(sample) for sample in self._members(batch)]
        moment = self._timeline.moment(batch.loader_pass, batch.number)
        return Blame(evidence={"batch": members}, moment=moment, batch=batch)

    def _members(self, batch: Batch) -> list[Sample]:
        dataset = batch.loader_pass.loader.dataset
        return [self.names.name(dataset, key, place) for place, key in enumerate(batch.keys)]
