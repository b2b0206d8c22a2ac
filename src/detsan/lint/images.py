"""Rules over image files: are they there, whole, and the pictures that were annotated?"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.pixels import (
    UnreadableImageError,
    annotated_size,
    in_threads,
    opened,
    orientation_of,
)
from detsan.lint.faults import Fault
from detsan.targets import Defect
from detsan.targets.objects import Integers


@dataclass(frozen=True)
class Probe:
    """What opening an image showed."""

    size_hw: tuple[int, int] = (0, 0)  # as `load_image` gives it
    orientation: int = 1
    turned: bool = False
    rule: str | None = None  # why it cannot be used
    message: str = ""


def probe_images(dataset: Dataset) -> list[Probe]:
    def probe(image: int) -> Probe:
        return _probe(dataset.image_path(image), tuple(dataset.images.declared_size_hw[image]))

    return list(in_threads(probe, range(len(dataset.images))))


def judge_images(dataset: Dataset, probes: list[Probe], size_hw: Integers) -> Iterator[Fault]:
    for rule in ("image-missing", "image-unreadable", "image-range"):
        rows = np.flatnonzero([probe.rule == rule for probe in probes])
        yield Fault(Defect(rule, rows, lambda row: probes[row].message, "error"), "images")
    yield _size_mismatch(dataset, size_hw)
    yield _orientation(probes)
    yield from _unannotated(dataset, size_hw)


def _probe(path: Path, declared_hw: tuple[float, ...]) -> Probe:
    if not os.path.exists(path):
        return Probe(rule="image-missing", message=f"{path.name} is not there")
    try:
        with opened(path) as image:
            stored_hw, orientation = (image.height, image.width), orientation_of(image)
            # Only decoding finds a file that is cut short. A JPEG allows it at an eighth the size.
            image.draft("L", (1, 1))
            image.load()
            strange = np.count_nonzero(~np.isfinite(np.asarray(image))) if image.mode == "F" else 0
    except UnreadableImageError as error:
        return Probe(rule="image-unreadable", message=f"{path.name} cannot be read: {error.reason}")
    size_hw, turned = annotated_size(stored_hw, orientation, declared_hw)
    if strange:
        message = f"{path.name} has pixels that are not finite: {strange:,} of them"
        return Probe(size_hw, rule="image-range", message=message)
    return Probe(size_hw, orientation, turned)


def _size_mismatch(dataset: Dataset, size_hw: Integers) -> Fault:
    declared = dataset.images.declared_size_hw
    rows = np.flatnonzero((np.abs(declared - size_hw) >= 1).any(1) & size_hw.all(1))
    rule, subject = "image-size-mismatch", "the declared size is"
    if dataset.format == "masks":
        rule, subject = "mask-size-mismatch", "the mask is"

    def describe(row: int) -> str:
        (height, width), (real_height, real_width) = declared[row], size_hw[row]
        return f"{subject} {width:g} x {height:g}, but the image is {real_width} x {real_height}"

    return Fault(Defect(rule, rows, describe, "error"), "images")


def _orientation(probes: list[Probe]) -> Fault:
    def describe(row: int) -> str:
        probe = probes[row]
        reading = "turns it upright" if probe.turned else "keeps it as stored, by its declared size"
        return f"an image has EXIF orientation {probe.orientation}; detsan {reading}"

    rows = np.flatnonzero([probe.orientation != 1 for probe in probes])
    return Fault(Defect("image-orientation", rows, describe), "images", left_out=False)


def _unannotated(dataset: Dataset, size_hw: Integers) -> Iterator[Fault]:
    """No label file is how YOLO says "background"; test images often have none in any format."""
    lacking = (dataset.images.source < 0) & size_hw.all(1)
    withheld = np.zeros_like(lacking)
    if "test" in dataset.splits and lacking[dataset.splits["test"]].all():
        withheld[dataset.splits["test"]] = True
    rule, rows = "annotation-missing", np.flatnonzero(lacking & ~withheld)
    message = "a test image has no annotations"
    yield Fault(Defect(rule, np.flatnonzero(withheld), lambda _: message, "note"), "images")
    if dataset.format != "yolo":
        yield Fault(Defect(rule, rows, lambda _: "an image has no annotation file"), "images")
        return
    for name, members in dataset.splits.items():
        if name != "test" and lacking[members].all():
            rows = np.setdiff1d(rows, members)
            yield _unlabelled_split(name, members)
    background = "an image has no label file, so it counts as background"
    yield Fault(Defect(rule, rows, lambda _: background, "note"), "images", left_out=False)


def _unlabelled_split(name: str, rows: Integers) -> Fault:
    message = f"no image of the {name} split has a label file"
    return Fault(Defect("annotation-missing", rows, lambda _: message), "images")
