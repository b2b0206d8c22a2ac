"""Judging a dataset before training: what is wrong with it, and what is left to train on."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from detsan.datasets import Dataset
from detsan.lint.faults import Fault, condense
from detsan.lint.images import judge_images, probe_images
from detsan.lint.objects import judge_table
from detsan.lint.segmentations import MaskSurvey, lacking_masks
from detsan.lint.verdict import Verdict
from detsan.targets import Defect, Objects
from detsan.targets.objects import Flags, Floats, Integers


def vet(dataset: Dataset, *, masks: bool = True) -> Verdict:
    """Find the faults that keep images and objects from being trained on. Decodes every image.

    With `masks=False` polygons and run lengths are not judged, so a sound box outlives its faulty
    mask. An image that loses all its objects is left out too: it is no true background.
    """
    objects = dataset.objects
    probes = probe_images(dataset)
    size_hw = np.array([probe.size_hw for probe in probes], np.int64).reshape(-1, 2)
    faults = list(judge_images(dataset, probes, size_hw))
    with np.errstate(all="ignore"):
        drawn_on_hw = _size_drawn_on(dataset, size_hw)
        boxes_xyxy, in_view = _clipped_boxes(dataset, drawn_on_hw)
        faults += _judge_objects(dataset, drawn_on_hw, in_view, masks)
        # A sliver that passed for rounding may have nothing left after clipping.
        vanished = np.flatnonzero(_kept(faults, "objects", len(objects)) & ~(in_view > 0))
    vanished = vanished[size_hw[objects.image[vanished], 0] > 0]
    message = "a box lies just outside its image, with nothing in view"
    faults.append(Fault(Defect("box-outside-image", vanished, lambda _: message), "objects"))

    sound = _kept(faults, "objects", len(objects))
    usable_images = _kept(faults, "images", len(dataset.images)) & ~dataset.images.damaged
    usable_images[np.setdiff1d(objects.image[~sound], objects.image[sound])] = False
    findings = chain(dataset.findings, *(fault.findings(dataset) for fault in faults))
    usable_objects = sound & usable_images[objects.image]
    return Verdict(condense(findings), usable_images, usable_objects, size_hw, boxes_xyxy)


def _judge_objects(dataset: Dataset, size_hw: Floats, in_view: Floats, masks: bool) -> list[Fault]:
    count = len(dataset.objects)
    # The boxes of mask files are made from the masks, so the two cannot disagree.
    if not (masks and dataset.has_masks) or dataset.format == "masks":
        return list(judge_table(dataset, np.ones(count, bool), size_hw, None, in_view))
    survey = MaskSurvey(dataset, size_hw)
    faults = list(survey.faults())
    judged = _kept(faults, "objects", count)
    faults += judge_table(dataset, judged, size_hw, survey.extent_xyxy, in_view)
    return [*faults, *lacking_masks(dataset, _kept(faults, "objects", count))]


def _size_drawn_on(dataset: Dataset, size_hw: Integers) -> Floats:
    """The declared size where it is not the file's, so that one wrong size is one finding."""
    declared = dataset.images.declared_size_hw
    real = np.where(size_hw > 0, size_hw, np.nan)
    return np.where(np.isnan(declared) | (np.abs(declared - real) < 1), real, declared)


def _clipped_boxes(dataset: Dataset, size_hw: Floats) -> tuple[Floats, Floats]:
    """The xyxy boxes in pixels, cut to their images, and the share of each that this leaves."""
    objects = Objects(dataset.objects.boxes, dataset.objects.image, size_hw, dataset.convention)
    whole = objects.pixels_xyxy
    clipped = np.minimum(whole.clip(0), np.nan_to_num(objects.canvas_xyxy, nan=np.inf))
    shares = (clipped[:, 2:] - clipped[:, :2]) / (whole[:, 2:] - whole[:, :2])
    return clipped, shares.prod(1)


def _kept(faults: Iterable[Fault], table: str, count: int) -> Flags:
    kept = np.ones(count, bool)
    for fault in faults:
        if fault.table == table and fault.left_out:
            kept[fault.defect.rows] = False
    return kept
