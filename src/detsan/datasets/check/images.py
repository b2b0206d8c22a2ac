"""Rules for image files: they must exist, be readable, and match their annotations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.check.probes import ImageProbes
from detsan.datasets.formats.yolo.ultralytics import MIN_IMAGE_SIDE, why_skipped, why_undecodable
from detsan.datasets.images.arrays import annotated_size
from detsan.datasets.images.failures import MAY_BE_VALID
from detsan.datasets.pixels import Header
from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import to_xyxy
from detsan.detection.targets import Defect
from detsan.errors import DetsanError


def check_images(dataset: Dataset, probes: ImageProbes) -> Iterator[Fault]:
    each = probes.of_image
    for rule in ("image-missing", "image-unreadable", "image-range"):
        rows = np.flatnonzero([probe.rule == rule and not probe.may_be_valid for probe in each])
        defect = Defect(rule, rows, lambda row: each[row].message)
        yield Fault(defect, "images").as_error_if_left_out()
    rows = np.flatnonzero([probe.may_be_valid for probe in each])
    yield Fault(
        Defect("image-unreadable", rows, lambda r: each[r].message, **MAY_BE_VALID), "images"
    )
    yield _missing_channels(dataset, probes)
    yield _unread("image-stack", probes, probes.conversion.unread_planes)
    yield _unread("image-channels-unused", probes, probes.conversion.unread_channels)
    yield _mixed_depths(probes)
    yield _size_mismatch(dataset, probes.size_hw)
    yield _orientation(dataset, probes)
    yield from _missing_annotations(dataset, probes.were_read | (probes.depth == "none"))


def annotated_sizes(dataset: Dataset, loaded_hw: Integers) -> Floats:
    """Return the (M, 2) image sizes to check objects against, so a wrong size is reported once.

    If the declared size differs from the file's, use the declared size, unless the boxes exceed it
    and fit the file.
    """
    declared, real = dataset.images.declared_size_hw, np.where(loaded_hw > 0, loaded_hw, np.nan)
    size_hw = np.where(np.isnan(declared) | (np.abs(declared - real) < 1), real, declared)
    rows = np.flatnonzero(np.take((np.abs(declared - real) >= 1).any(1), dataset.objects.image))
    images = dataset.objects.image[rows]
    reach_hw = box_reach(dataset, rows)
    past_declared, past_real = (images[(reach_hw > s[images]).any(1)] for s in (declared, real))
    fitting = np.setdiff1d(past_declared, past_real)
    size_hw[fitting] = real[fitting]
    return size_hw


def box_reach(dataset: Dataset, rows: Integers) -> Floats:
    """Return the (N, 2) image height and width that each box needs, allowing for one pixel."""
    return to_xyxy(dataset.objects.boxes[rows], dataset.convention.format)[:, [3, 2]] - 1


def _missing_channels(dataset: Dataset, probes: ImageProbes) -> Fault:
    def describe(row: int) -> str:
        return probes.conversion.missing_channel(probes.of_image[row].header.channels)

    read = np.flatnonzero(probes.were_read)
    rows = np.array([row for row in read.tolist() if describe(row)], np.int64)
    if len(rows) == len(read) > 0:  # the option is wrong, not the files
        raise DetsanError(f"cannot read {dataset.image_path(rows[0])}: {describe(rows[0])}")
    why, help = "Training leaves the image out.", "Choose channels that every image has."
    return Fault(Defect("image-unreadable", rows, describe, why=why, help=help), "images")


def _unread(rule: str, probes: ImageProbes, describe: Callable[[Header], str]) -> Fault:
    each = probes.of_image
    rows = np.flatnonzero([bool(describe(probe.header)) for probe in each])
    return Fault(Defect(rule, rows, lambda row: describe(each[row].header)), "images")


def _mixed_depths(probes: ImageProbes) -> Fault:
    """Report the rarer kind, if some images are stretched and others are not."""
    is_deep = np.zeros(len(probes.size_hw), bool)
    is_deep[: len(probes.of_image)] = [probe.header.is_deep for probe in probes.of_image]
    deep, shallow = np.flatnonzero(is_deep), np.flatnonzero(probes.were_read & ~is_deep)
    if len(deep) <= len(shallow):
        rows = deep
        message = f"an image has more than 8 bits, unlike {len(shallow):,} of the others"
    else:
        rows, message = shallow, f"an image has 8 bits, and {len(deep):,} of the others have more"
    defect = Defect(
        "image-range",
        rows,
        lambda _: message,
        why="Only images with more than 8 bits are stretched, so the two kinds look different.",
        help="Save all the images with the same bit depth.",
    )
    return Fault(defect, "images", left_out=False)


def _size_mismatch(dataset: Dataset, size_hw: Integers) -> Fault:
    declared = dataset.images.declared_size_hw
    rows = np.flatnonzero((np.abs(declared - size_hw) >= 1).any(1) & size_hw.all(1))
    rule, subject = "image-size-mismatch", "the declared size is"
    if dataset.traits.mask_files:
        rule, subject = "mask-size-mismatch", "the mask is"

    def describe(row: int) -> str:
        (height, width), (real_height, real_width) = declared[row], size_hw[row]
        return f"{subject} {width:g} x {height:g}, but the image is {real_width} x {real_height}"

    return Fault(Defect(rule, rows, describe), "images").as_error_if_left_out()


def _orientation(dataset: Dataset, probes: ImageProbes) -> Fault:
    def describe(row: int) -> str:
        header = probes.of_image[row].header
        declared_hw = tuple(dataset.images.declared_size_hw[row])
        _, turned = annotated_size(header.stored_hw, header.orientation, declared_hw)
        reading = "rotates it" if turned else "keeps it as stored, to match its declared size"
        return f"an image has EXIF orientation {header.orientation}; detsan {reading}"

    rows = np.flatnonzero([probe.header.orientation != 1 for probe in probes.of_image])
    return Fault(Defect("image-orientation", rows, describe), "images")


def _missing_annotations(dataset: Dataset, present: Flags) -> Iterator[Fault]:
    """Report images with no annotation file.

    In YOLO, no label file means background. In any format, test images often have no annotations.
    """
    missing = (dataset.images.source < 0) & present
    unlabeled_test = np.zeros_like(missing)
    if "test" in dataset.splits and missing[dataset.splits["test"]].all():
        unlabeled_test[dataset.splits["test"]] = True
    rule, rows = "annotation-missing", np.flatnonzero(missing & ~unlabeled_test)
    message, why = "a test image has no annotations", "No score can be measured on it."
    unscored = Defect(rule, np.flatnonzero(unlabeled_test), lambda _: message, "note", why=why)
    yield Fault(unscored, "images")
    if not dataset.traits.optional_files:
        yield Fault(Defect(rule, rows, lambda _: "an image has no annotation file"), "images")
        return
    for name, members in dataset.splits.items():
        if name != "test" and missing[members].all():
            rows = np.setdiff1d(rows, members)
            yield _unlabeled_split(name, members)
    background = Defect(
        rule,
        rows,
        lambda _: "an image has no label file, so it counts as background",
        "note",
        why="If it contains an object, the model learns to miss it.",
        help="Label the image, or give it an empty label file if it has no objects.",
    )
    yield Fault(background, "images", left_out=False)


def _unlabeled_split(name: str, rows: Integers) -> Fault:
    message = f"no image of the {name} split has a label file"
    return Fault(Defect("annotation-missing", rows, lambda _: message), "images", one_cause=True)


def skipped_images(dataset: Dataset, size_hw: Integers) -> Iterator[Fault]:
    """Report the images that Ultralytics skips. `size_hw` is (M, 2), and 0 if not read."""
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
