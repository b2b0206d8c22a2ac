"""The part of a dataset that a run trains and validates on."""

from dataclasses import dataclass

import numpy as np

from detsan.datasets import Dataset, Split, split_for_training
from detsan.errors import DetsanError
from detsan.lint import Verdict
from detsan.models import ObjectSizes
from detsan.targets.objects import Flags, Integers


@dataclass(frozen=True)
class Selection:
    """Images and objects are rows of the dataset's tables."""

    dataset: Dataset
    verdict: Verdict
    split: Split
    masks: bool

    def annotations_of(self, image: int) -> Integers:
        """What an image is evaluated against: its sound objects and its crowds."""
        rows = self.dataset.objects_of(image)
        return rows[self.verdict.usable_objects[rows]]

    def objects_of(self, image: int) -> Integers:
        """What an image teaches. A crowd is a region, not an object to find."""
        rows = self.annotations_of(image)
        return rows[~self.dataset.objects.crowd[rows]]

    def objects_in(self, images: Integers) -> Flags:
        objects = self.dataset.objects
        return self.verdict.usable_objects & ~objects.crowd & np.isin(objects.image, images)

    def size_hw(self, image: int) -> tuple[int, int]:
        height, width = self.verdict.image_size_hw[image].tolist()
        return height, width

    def object_sizes(self) -> ObjectSizes:
        rows = self.objects_in(self.split.train)
        boxes, images = self.verdict.boxes_xyxy[rows], self.dataset.objects.image[rows]
        return ObjectSizes(
            sizes_hw=(boxes[:, 2:] - boxes[:, :2])[:, ::-1],
            image_sides=self.verdict.image_size_hw[images].max(1).astype(float),
            labels=self.dataset.objects.label[rows],
            most_in_an_image=int(np.bincount(images).max()),
        )


def select(dataset: Dataset, verdict: Verdict, *, masks: bool, seed: int) -> Selection:
    """Split what `verdict` left usable. Both sides are sure to hold an object."""
    if not verdict.usable_objects.any():
        raise DetsanError(f"{dataset.root} has no sound object to train on")
    split = split_for_training(dataset, verdict.usable_images, seed)
    selection = Selection(dataset, verdict, split, masks)
    for name, images in (("training", split.train), ("validation", split.validation)):
        if not selection.objects_in(images).any():
            raise DetsanError(f"the {name} images of {dataset.root} hold no sound object")
    return selection
