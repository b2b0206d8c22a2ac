"""Rules over boxes, labels, masks and images, written once for files and for live tensors.

The rules see only NumPy arrays and per-object summaries. Callers make the summaries where the
data lives, and turn each `Defect` into findings that name their own kind of sample.
"""

from detsan.targets.defect import Defect
from detsan.targets.object_rules import check_objects
from detsan.targets.objects import (
    BoxConvention,
    BoxFormat,
    Classes,
    MaskSummaries,
    Objects,
)

__all__ = [
    "BoxConvention",
    "BoxFormat",
    "Classes",
    "Defect",
    "MaskSummaries",
    "Objects",
    "check_objects",
]
