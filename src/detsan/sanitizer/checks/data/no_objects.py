"""Training in which every image is background."""

from dataclasses import dataclass, field
from typing import Any

from detsan.detection.adapters import parse_batch
from detsan.detection.targets.inference import is_placeholder
from detsan.findings import Finding, counted
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.checks.data.reading import read_boxes
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Forward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.snapshot import Snapshot
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo

_MIN_IMAGES = 8
_MIN_WITHOUT_EPOCH = 32  # for a run that has ended, and whose epochs cannot be told
_NEARLY_ALL = 0.8  # with drop_last, an epoch leaves some samples out
_MAX_UNKNOWN_STEPS = 8  # whose targets cannot be found
_MAX_SERVED = 4  # batches that a script may fetch ahead


@dataclass
class _Epoch:
    """The training images of one pass so far, none of which had an object."""

    number: int | None = None
    size: float | None = None  # this rank's share of the dataset
    images: int = 0
    stack: Stack = field(default_factory=list)
    step_info: StepInfo | None = None


class NoObjectsCheck(Check):
    """It looks at every step until it has seen an object, which is mostly in the first."""

    def start(self) -> None:
        self._is_over = self.engine.settings.scratch is not None  # a rehearsal has no whole epoch
        self._served: list[tuple[Snapshot, bool]] = []  # each batch, and whether it is collated
        self._epoch, self._images, self._unknown_steps = _Epoch(), 0, 0

    def on_fork(self) -> None:
        self._epoch, self._images = _Epoch(), 0

    def on_batch(self, batch: ServedBatch, data: Any) -> None:
        if not self._is_over and self.engine.checks_targets:
            self._served = [*self._served, (batch.data, batch.loader_pass.batched)][-_MAX_SERVED:]

    def on_forward(self, forward: Forward) -> None:
        if self._served and not forward.call.grad_enabled:
            self._served = []  # they were for validation

    def before_backward(self, backward: Backward) -> None:
        if self._is_over or not self.engine.checks_targets:
            return
        state, served, self._served = self.engine.state, self._served, []
        calls = state.calls.learning
        found = [batch for call in calls if (batch := parse_batch(call.inputs.tree))]
        trees = (data.tree if is_batched else [data.tree] for data, is_batched in served)
        found = found or [
            batch for tree in trees if (batch := parse_batch(tree)) and len(batch.images)
        ]
        if not found:
            self._unknown_steps += not self._images
            self._is_over = self._unknown_steps > _MAX_UNKNOWN_STEPS
            return
        self._enter(state.timeline.current)
        self._epoch.stack = calls[0].stack if calls else backward.stack
        self._epoch.step_info = state.timeline.step_info()
        counts: list[int] = []
        for batch in found:
            read_boxes(self, batch, lambda boxes: counts.append(self._count_empty(boxes)))
        self.read([], lambda _: self._add(max(counts, default=0)))

    def finish(self) -> None:
        epoch = self._epoch
        if epoch.images >= (_NEARLY_ALL * epoch.size if epoch.size else _MIN_WITHOUT_EPOCH):
            self._report()

    def _enter(self, current: LoaderPass | None) -> None:
        number = current.epoch if current else None
        if number != self._epoch.number:
            self.finish()
            self._epoch = _Epoch(number, _share_of(current.dataset) if current else None)

    def _count_empty(self, boxes: list[Any] | None) -> int:
        if boxes is None or not all(is_placeholder(own).all() for own in boxes):
            self._is_over, self._served = True, []
        return len(boxes or ())

    def _add(self, images: int) -> None:
        self._images += images
        self._epoch.images += images
        if self._epoch.size and self._epoch.images >= self._epoch.size:
            self._report()

    def _report(self) -> None:
        epoch = self._epoch
        if not self._is_over and self._images >= _MIN_IMAGES:
            self._is_over, self._served = True, []
            span = "the run" if epoch.number is None else "an epoch"
            message = f"none of the {counted(epoch.images, 'training image')} of {span} has a box"
            finding = Finding("no-objects", message, evidence={"images": epoch.images})
            self.engine.submit(PendingFinding(finding, epoch.stack, step_info=epoch.step_info))


def _share_of(dataset: Any) -> float | None:
    try:
        return len(dataset) / internals.world_size()
    except (TypeError, NotImplementedError):
        return None
