"""What an evaluator was given: the ground truth and the predictions of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from detsan.detection.targets.objects import BoxFormat, Flags, Floats, Integers

T = TypeVar("T")

MAX_IMAGES = 200  # that are scored again under each hypothesis
MAX_ID = 2**63 - 1  # of a class


@dataclass(frozen=True)
class Boxes:
    """The objects or the detections of one image, as they were given."""

    boxes: Floats  # (N, 4)
    labels: Integers  # (N,)
    scores: Floats | None = None  # (N,) of detections
    # (N,) of objects. Neither kind counts as missed, and a detection on one is no error.
    is_crowd: Flags | None = None  # it excuses every detection that lies inside it
    is_difficult: Flags | None = None


@dataclass(frozen=True)
class ScoredImage:
    ground_truth: Boxes
    detections: Boxes
    size_hw: tuple[float, float] | None = None  # of the image that the ground truth refers to


@dataclass(frozen=True)
class Evaluation:
    images: Sequence[ScoredImage]
    box_format: BoxFormat  # in which the evaluator reads the boxes of both sides
    receiver: str  # completes "the predicted boxes ...", as "given to loadRes" does
    class_ids: Sequence[int] = ()  # the ids that the dataset declares, if it does
    input_sizes_hw: Sequence[tuple[int, int]] = ()  # of the images that the model got, if seen


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced. It draws no random number."""
    if len(items) <= count:
        return list(items)
    return [items[n] for n in np.linspace(0, len(items) - 1, count).round().astype(int).tolist()]
