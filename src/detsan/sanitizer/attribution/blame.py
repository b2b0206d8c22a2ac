"""The answer to "which sample?": some, none, or we cannot tell."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from detsan.findings import Sample
from detsan.sanitizer.attribution.batches import Batch
from detsan.sanitizer.timeline import Moment


@dataclass(frozen=True)
class Blame:
    samples: tuple[Sample, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    moment: Moment | None = None
    batch: Batch | None = None
    tensors: list[Tensor] = field(default_factory=list)  # of the first guilty sample, to draw it
    # The samples, after loading them again. That may disturb the dataset, so the run must be over.
    confirmed: Callable[[], tuple[Sample, ...]] | None = None
