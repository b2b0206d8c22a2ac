"""The engine's view of a run, in the form that the review of scorings needs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch.utils.data import Subset

from detsan.detection.adapters.limits import Limit
from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.evaluators.run import Predicted
from detsan.sanitizer.evaluators.scoring import current_site

_MAX_SIZES = 8
_MAX_INDICES = 200_000


class LiveRun:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._predicted, self._predicted_at = Predicted(), 0
        self.is_rehearsal = engine.settings.scratch is not None
        self.has_predicted = False

    @property
    def is_watching(self) -> bool:
        """Our own trainer, which checks its own targets, also scores its own predictions."""
        return (
            not internals.is_compiling()
            and self._engine.checks_targets
            and self._engine.is_watching
        )

    @property
    def steps(self) -> int:
        return self._engine.states.totals.steps

    @property
    def world_size(self) -> int:
        return internals.world_size()

    @property
    def predicted(self) -> Predicted:
        if self._predicted_at != self.steps:
            self._predicted, self._predicted_at = Predicted(), self.steps
        return self._predicted

    @property
    def findings(self) -> Sequence[Finding]:
        return self._engine.reporter.report.findings

    def report(self, finding: Finding) -> None:
        self._engine.report(finding)

    def shield(self) -> AbstractContextManager[None]:
        return self._engine.shield()

    def note_prediction(
        self, sizes_hw: list[tuple[int, int]], limit: Limit | None, batch: ServedBatch | None
    ) -> None:
        predicted, self.has_predicted = self.predicted, True
        predicted.count += len(sizes_hw)
        if limit and limit != predicted.limit:
            predicted.limit, predicted.site = limit, current_site()
        if len(predicted.sizes_hw) < _MAX_SIZES:
            predicted.sizes_hw |= dict.fromkeys(sizes_hw)
        if batch and len(predicted.indices) < _MAX_INDICES:
            dataset, keys = batch.loader_pass.dataset, [k for k in batch.keys if type(k) is int]
            # A script may take its rank's share as a Subset, where others have a sampler.
            if type(dataset) is Subset:
                keys = [int(dataset.indices[key]) for key in keys]
            predicted.indices.update(keys)
