"""The answer to "which sample?": some, none, or we cannot tell."""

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
    # The samples, after loading them again. That may disturb the dataset, so the run must be over.
    confirmed: Callable[[], tuple[Sample, ...]] | None = None
