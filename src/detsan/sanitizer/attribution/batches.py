"""The recent batches from data loaders, and which of them a model is working on.

It is not always the newest: scripts prefetch, cache, filter and slice batches. So a sample is
recognized by its tensors' values. Its position is used only if the values do not identify it.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from detsan.detection.adapters import DetectionBatch, parse_batch
from detsan.detection.targets.conventions import ConventionInference
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.snapshot import RandomState, Snapshot
from detsan.sanitizer.recording.timeline import LoaderPass
from detsan.sanitizer.recording.trees import SMALL, tensors_in

_RECENT = 2
_MAX_HELD = 1024


@dataclass(eq=False)
class ServedBatch:
    """A copy of a batch, as its loader served it."""

    loader_pass: LoaderPass
    number: int  # counted from the start of its pass over the loader
    keys: Sequence[Any]  # from the sampler, one per sample; None in an iterable dataset
    data: Snapshot
    random: RandomState = field(default_factory=RandomState.now)
    first_tensor: "weakref.ref[Tensor] | None" = None
    inference: ConventionInference | None = None  # of its loader's boxes

    @property
    def tree(self) -> Any:
        """The data. A loader that does not make batches has served a batch of one."""
        return self.data.tree if self.loader_pass.batched else [self.data.tree]

    def parse(self) -> DetectionBatch | None:
        """Find the images and the targets in the copy. No values are read."""
        return parse_batch(self.tree)

    def layout(self) -> Layout:
        return Layout(self.tree, len(self.keys), self.inference)


class RecentBatches:
    def __init__(self) -> None:
        self._recent: deque[ServedBatch] = deque()
        self._held: dict[ServedBatch, weakref.ref[Tensor]] = {}

    @property
    def newest(self) -> ServedBatch | None:
        """The newest batch, which the script is probably using. None once its loader has ended."""
        newest = self._recent[-1] if self._recent else None
        return newest if newest and not newest.loader_pass.exhausted else None

    def follows_same_size(self, batch: ServedBatch) -> bool:
        """Whether the batch before it was no larger, so that its size alone is not the fault."""
        earlier = (b for b in self._recent if b.loader_pass is batch.loader_pass)
        return batch.number > 0 and all(len(b.keys) <= len(batch.keys) for b in earlier)

    def add(self, loader_pass: LoaderPass, keys: Sequence[Any], data: Any) -> ServedBatch:
        batch = ServedBatch(loader_pass, loader_pass.served, keys, Snapshot(data))
        first = next(tensors_in(data), None)
        batch.first_tensor = None if first is None else weakref.ref(first)
        self.keep(batch)
        return batch

    def keep(self, batch: ServedBatch) -> None:
        self._recent.append(batch)
        if len(self._recent) > _RECENT:
            self._retire(self._recent.popleft())

    def release(self) -> None:
        for batch in list(self._recent):
            batch.data.release()

    def sharing_memory(self, tensor: Tensor) -> ServedBatch | None:
        """Return the older batch whose first tensor shares memory with `tensor`, if any.

        Images are matched by memory because their values are too large to keep.
        """
        firsts = ((batch, first()) for batch, first in list(self._held.items()))
        key = internals.storage_key(tensor)
        return next(
            (b for b, t in firsts if t is not None and internals.storage_key(t) == key), None
        )

    def find(
        self, tensors: list[Tensor], position: int, size: int
    ) -> tuple[ServedBatch, int] | None:
        """Return the batch and position of the sample that a model got at `position` of `size`."""
        distinctive = [plain(tensor).cpu() for tensor in tensors if _is_distinctive(tensor)]
        best: list[tuple[ServedBatch, int]] = []
        best_score = 0
        for batch in (*reversed(self._recent), *reversed(list(self._held))):
            layout = batch.layout()
            for place in sorted(range(layout.size), key=lambda place: place != position):
                held = layout.tensors_of(place)
                score = sum(any(_same(wanted, tensor) for tensor in held) for wanted in distinctive)
                if score and score == len(distinctive) and place == position:
                    return batch, place
                if score > best_score:
                    best, best_score = [], score
                if score and score == best_score:
                    best.append((batch, place))
        if len({(id(b.loader_pass.dataset), str(b.keys[place])) for b, place in best}) == 1:
            return best[0]
        newest = self.newest
        if newest and len(newest.keys) == size and (not best or (newest, position) in best):
            return newest, position
        return None

    def _retire(self, batch: ServedBatch) -> None:
        """Keep an old batch's small tensors for as long as the script holds that batch."""
        batch.data.release()  # a check may still hold it
        first = batch.first_tensor() if batch.first_tensor else None
        if first is None or len(self._held) >= _MAX_HELD:
            return
        self._held[batch] = weakref.ref(first, lambda _: self._held.pop(batch, None))
        batch.data.drop_large()


def shares_content(tensors: list[Tensor], others: list[Tensor]) -> bool:
    distinctive = (plain(t).cpu() for t in tensors if t.is_floating_point() and _is_distinctive(t))
    return any(_same(wanted, other) for wanted in distinctive for other in others)


def _is_distinctive(tensor: Tensor) -> bool:
    """Whether the tensor can identify a sample. Boxes can; a few labels are too common."""
    return not tensor.is_meta and tensor.numel() >= (4 if tensor.is_floating_point() else 16)


def _same(wanted: Tensor, tensor: Tensor) -> bool:
    if wanted.shape != tensor.shape or tensor.is_meta:
        return False
    if wanted.numel() > SMALL:  # a few values tell most images apart
        few = tuple(slice(None, None, -(-side // 4)) for side in wanted.shape)
        if wanted[few].numel() <= SMALL and not _same(wanted[few], plain(tensor)[few]):
            return False
    other = plain(tensor).to(wanted)
    if wanted.equal(other):
        return True
    return bool(((wanted == other) | (wanted.isnan() & other.isnan())).all())
