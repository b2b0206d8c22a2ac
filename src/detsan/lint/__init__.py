"""Rules over a whole dataset. Nothing here imports torch.

    findings = inspect(dataset, images="headers").findings()  # every rule

    verdict = filter_for_training(dataset, masks=True)  # only the rules that bear on training
    split = split_for_training(dataset, verdict.usable_images, seed=0)
    rows = dataset.objects_of(image)
    rows = rows[verdict.usable_objects[rows]]
    boxes = verdict.boxes_xyxy[rows]

Each finding names its annotation file, its line or record, and its image.
"""

from detsan.lint.faults import Fault
from detsan.lint.inspection import Inspection, inspect
from detsan.lint.probes import ImageDepth, Progress
from detsan.lint.trainable import TrainableSubset, filter_for_training

__all__ = [
    "Fault",
    "ImageDepth",
    "Inspection",
    "Progress",
    "TrainableSubset",
    "filter_for_training",
    "inspect",
]
