"""Rules for the images that Ultralytics skips, in a dataset with a data.yaml."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.formats.yolo.ultralytics import MIN_IMAGE_SIDE, why_skipped, why_undecodable
from detsan.detection.targets import Defect
from detsan.detection.targets.objects import Integers


def skipped_images(dataset: Dataset, size_hw: Integers) -> Iterator[Fault]:
    """`size_hw` is (M, 2), with 0 for the files that were not read."""
    if not dataset.traits.for_ultralytics:
        return
    read = np.flatnonzero(size_hw.all(1))

    def describe_size(image: int) -> str:
        height, width = size_hw[image]
        return f"an image has {width} x {height} pixels, and a side needs {MIN_IMAGE_SIDE}"

    small = read[size_hw[read].min(1) < MIN_IMAGE_SIDE]
    yield Fault(Defect("image-too-small", small, describe_size), "images")
    paths = {row: dataset.image_path(row) for row in read.tolist()}
    yield Fault(_wrong_formats(paths, why_skipped), "images")
    # A note, since such images are usual in science, and `detsan train` reads them in full.
    advice = "To train with Ultralytics, save the image with 8 bits and up to three channels."
    deep = replace(_wrong_formats(paths, why_undecodable), severity="note", help=advice)
    yield Fault(deep, "images")


def _wrong_formats(paths: dict[int, Path], why: Callable[[Path], str]) -> Defect:
    reasons = {row: text for row, path in paths.items() if (text := why(path))}
    return Defect("image-format", np.array(list(reasons), np.int64), reasons.__getitem__)
