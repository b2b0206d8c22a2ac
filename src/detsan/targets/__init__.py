"""Rules over boxes, labels, masks and images, written once for files and for live tensors.

The rules see only NumPy arrays and per-object summaries. Callers make the summaries where the
data lives, and turn each `Defect` into findings that name their own kind of sample.
"""

from detsan.targets.defect import Defect
from detsan.targets.judge import judge_objects
from detsan.targets.objects import (
    BoxConvention,
    BoxFormat,
    Classes,
    MaskSummaries,
    Objects,
    summarize_masks,
)

__all__ = [
    "BoxConvention",
    "BoxFormat",
    "Classes",
    "Defect",
    "MaskSummaries",
    "Objects",
    "judge_objects",
    "summarize_masks",
]
