"""Rules over a whole dataset. Nothing here imports torch.

    verdict = vet(dataset, masks=True)  # masks=False where only boxes are trained on
    split = split_for_training(dataset, verdict.usable_images, seed=0)
    rows = dataset.objects_of(image)
    rows = rows[verdict.usable_objects[rows]]
    boxes = verdict.boxes_xyxy[rows]

Each finding names its annotation file, its line or record, and its image.
"""

from detsan.lint.verdict import Verdict
from detsan.lint.vetting import vet

__all__ = ["Verdict", "vet"]
