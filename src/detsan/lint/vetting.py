"""Judging a dataset before training: what is wrong with it, and what is left to train on."""

import numpy as np

from detsan.datasets import Dataset
from detsan.lint.faults import kept_rows
from detsan.lint.inspection import inspect
from detsan.lint.objects import clip_boxes
from detsan.lint.verdict import Verdict


def vet(dataset: Dataset, *, masks: bool = True) -> Verdict:
    """Find the faults that keep images and objects from being trained on. Decodes every image.

    With `masks=False` polygons and run lengths are not judged, so a sound box outlives its faulty
    mask. An image that loses all its objects is left out too: it is no true background.
    """
    inspection = inspect(dataset, purpose="masks" if masks else "boxes")
    image_of = dataset.objects.image
    sound = kept_rows(inspection.faults, "objects", len(image_of))
    usable = kept_rows(inspection.faults, "images", len(dataset.images)) & ~dataset.images.damaged
    usable[np.setdiff1d(image_of[~sound], image_of[sound])] = False
    return Verdict(
        findings=inspection.findings(),
        usable_images=usable,
        usable_objects=sound & usable[image_of],
        image_size_hw=inspection.loaded_size_hw,
        boxes_xyxy=clip_boxes(dataset, inspection.image_size_hw),
    )
