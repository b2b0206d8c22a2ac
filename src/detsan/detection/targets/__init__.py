"""Rules for boxes, labels, masks and images, shared by annotation files and live tensors.

The rules see only NumPy arrays and per-object summaries. Callers compute the summaries on the
data's own device, and turn each `Defect` into findings that name the samples.
"""

from detsan.detection.targets.object_rules import check_objects
from detsan.detection.targets.objects import (
    Classes,
    Defect,
    MaskSummaries,
    Objects,
)

__all__ = ["Classes", "Defect", "MaskSummaries", "Objects", "check_objects"]
