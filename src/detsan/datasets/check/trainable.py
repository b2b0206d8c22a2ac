"""Checks a dataset before training, and selects the images and objects that can be used."""

from dataclasses import dataclass

import numpy as np

from detsan.datasets import Dataset, PixelConversion
from detsan.datasets.check.clipping import clip_boxes
from detsan.datasets.check.faults import kept_rows
from detsan.datasets.check.inspection import inspect
from detsan.datasets.pixels import DEFAULT_CONVERSION
from detsan.detection.targets.objects import Flags, Floats, Integers
from detsan.findings import Finding


@dataclass(frozen=True)
class TrainableSubset:
    """A dataset's findings, and the rows of its tables that can be used for training."""

    findings: tuple[Finding, ...]  # errors first
    usable_images: Flags  # (M,)
    usable_objects: Flags  # (N,) also False in an unusable image; crowds are usable as crowds
    image_size_hw: Integers  # (M, 2) as `load_image` gives it; 0 where it cannot be read
    boxes_xyxy: Floats  # (N, 4) in those pixels, clipped to the image; usable ones have an area
    twin_groups: Integers  # (M,) equal for the images of a split that show one picture

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The errors and warnings. A strict run refuses to start if there are any."""
        return tuple(finding for finding in self.findings if finding.severity != "note")


def filter_for_training(
    dataset: Dataset, *, masks: bool = True, conversion: PixelConversion = DEFAULT_CONVERSION
) -> TrainableSubset:
    """Find the images and objects that can be used for training. This decodes every image.

    With `masks=False`, polygons and RLE are not checked, so a valid box is kept even if its mask is
    invalid. An image that loses all its objects is left out too, since it is not really background.
    """
    inspection = inspect(dataset, purpose="masks" if masks else "boxes", conversion=conversion)
    image_of = dataset.objects.image
    valid = kept_rows(inspection.faults, "objects", len(image_of))
    usable = kept_rows(inspection.faults, "images", len(dataset.images)) & ~dataset.images.damaged
    usable[np.setdiff1d(image_of[~valid], image_of[valid])] = False
    with np.errstate(all="ignore"):
        clipped = clip_boxes(dataset, inspection.image_size_hw).pixels_xyxy
    return TrainableSubset(
        findings=inspection.findings(),
        usable_images=usable,
        usable_objects=valid & usable[image_of],
        image_size_hw=inspection.loaded_size_hw,
        boxes_xyxy=clipped,
        twin_groups=inspection.twin_groups,
    )
