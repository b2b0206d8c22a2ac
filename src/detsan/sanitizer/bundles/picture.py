"""A picture of one sample of a batch, with its boxes and masks."""

from typing import Any

import numpy as np
from PIL import Image

from detsan.detection.adapters import parse_batch
from detsan.detection.adapters.search import find_images
from detsan.detection.targets import Objects, check_objects
from detsan.detection.targets.conversion import target_to_numpy, to_numpy
from detsan.detection.targets.inference import ConventionInference
from detsan.pages.drawing import draw_objects
from detsan.pages.drawing.arrays import viewable

_MIN_SIDE_PX = 512


def draw_sample(data: Any, position: int) -> Image.Image | None:
    """Draw the sample at `position`. Returns None if the batch has no image there."""
    found = parse_batch(data)
    batch = found and found.on_host()
    images = batch.images if batch else find_images(data)
    if position >= len(images) or getattr(images[position], "is_meta", False):
        return None
    image = viewable(to_numpy(images[position]))
    target = (
        target_to_numpy(batch.targets[position]) if batch and position < len(batch.targets) else {}
    )
    boxes, labels, masks = (target.get(key) for key in ("boxes", "labels", "masks"))
    if not (isinstance(boxes, np.ndarray) and boxes.shape[1:] == (4,)):
        boxes = np.zeros((0, 4))
    objects = Objects(boxes.astype(float), np.zeros(len(boxes), int), np.array([image.shape[:2]]))
    inference = ConventionInference(batch.habit if batch else None)
    inference.add(objects)
    objects = inference.applied_to(objects)
    defects = (defect for defect in check_objects(objects) if defect.severity != "note")
    has_labels = isinstance(labels, np.ndarray) and labels.shape == (len(boxes),)
    return draw_objects(
        image,
        objects.pixels_xyxy,
        [f"{label:g}" for label in target["labels"]] if has_labels else None,
        masks if isinstance(masks, np.ndarray) and masks.ndim == 3 else None,
        highlight=[row for defect in defects for row in defect.rows],
        min_side=_MIN_SIDE_PX,
    )
