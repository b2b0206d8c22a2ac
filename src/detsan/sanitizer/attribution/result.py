"""The result of attribution: the faulty samples, no sample, or unknown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from detsan.findings import Sample
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.recording.timeline import StepInfo


@dataclass(frozen=True)
class Attribution:
    samples: tuple[Sample, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    step_info: StepInfo | None = None
    batch: ServedBatch | None = None
    shown: tuple[Any, int] | None = None  # a batch and the first faulty position, for a picture
    # Loads the samples again to confirm them. That may change the dataset's state, so call it only
    # when the run is over.
    confirmed: Callable[[], tuple[Sample, ...]] | None = None
