"""Rules over a whole dataset. Nothing here imports torch.

    findings = inspect(dataset, images="headers").findings()  # every rule

    subset = filter_for_training(dataset, masks=True)  # only the rules that affect training
    split = split_for_training(dataset, subset.usable_images, seed=0)
    rows = dataset.objects_of(image)
    rows = rows[subset.usable_objects[rows]]
    boxes = subset.boxes_xyxy[rows]

Each finding names its annotation file, its line or record, and its image.
"""

from detsan.datasets.check.faults import Fault
from detsan.datasets.check.inspection import (
    Inspection,
    TrainableSubset,
    filter_for_training,
    inspect,
)
from detsan.datasets.check.probes import ImageDepth, Progress

__all__ = [
    "Fault",
    "ImageDepth",
    "Inspection",
    "Progress",
    "TrainableSubset",
    "filter_for_training",
    "inspect",
]
