"""Builds the page's content from an inspection of a dataset's files."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from detsan.datasets import Dataset, load_image, load_masks
from detsan.datasets.pixels import in_threads
from detsan.drawing import Canvas
from detsan.errors import DetsanError
from detsan.findings import Finding, Policy
from detsan.lint.inspection import Inspection
from detsan.lint.page.content import MAX_CARDS, Card, Content, sides_of, take_turns
from detsan.targets.objects import Flags, Floats

_MAX_IMAGES_PER_NOTE = 12
_MAX_PER_CARD = 5  # findings of one rule
_MAX_MASKS = 300


def content_of(inspection: Inspection, policy: Policy, with_pictures: bool) -> Content:
    dataset = inspection.dataset
    faults = [fault for fault in inspection.faults if policy.wants(fault.defect.rule)]
    others: dict[int, list[Finding]] = defaultdict(list)
    for finding in policy.apply(inspection.others):
        for sample in finding.samples[
            : _MAX_IMAGES_PER_NOTE if finding.severity == "note" else None
        ]:
            if sample.index is not None:
                others[sample.index].append(finding)
    owners = [fault.images(dataset) for fault in faults]
    by_rule = [
        np.unique(images).tolist()[
            : _MAX_IMAGES_PER_NOTE if fault.defect.severity == "note" else None
        ]
        for fault, images in zip(faults, owners, strict=True)
    ]
    flagged = take_turns([*by_rule, list(others)])
    with np.errstate(all="ignore"):
        boxes_xyxy = inspection.objects().pixels_xyxy

    def card(image: int) -> Card:
        own = [
            (f, f.defect.rows[images == image]) for f, images in zip(faults, owners, strict=True)
        ]
        shown = (f.finding(dataset, row) for f, rows in own for row in rows[:_MAX_PER_CARD])
        findings = [*others.get(image, ()), *policy.apply(shown)]
        highlighted = [row for fault, rows in own if fault.table == "objects" for row in rows]
        picture = _picture(dataset, image, boxes_xyxy, highlighted) if with_pictures else None
        return Card(dataset.images.file[image], findings, picture)

    cards = list(in_threads(card, flagged[:MAX_CARDS]))
    counts = _class_counts(dataset)
    return Content(dataset.name, cards, len(flagged) - len(cards), counts, sides_of(boxes_xyxy))


def _picture(
    dataset: Dataset, image: int, boxes_xyxy: Floats, highlighted: list[int]
) -> str | None:
    try:
        pixels = load_image(dataset, image)
    except DetsanError:
        return None
    rows = dataset.objects_of(image)
    names = [
        dataset.class_names[label] if label >= 0 else f"class {category}"
        for label, category in zip(
            dataset.objects.label[rows], dataset.objects.category_id[rows], strict=True
        )
    ]
    masks = (_mask(dataset, row, pixels.shape[:2]) for row in rows[:_MAX_MASKS])
    faulty = np.flatnonzero(np.isin(rows, highlighted))
    return Canvas(pixels).draw(boxes_xyxy[rows], names, masks, faulty)


def _mask(dataset: Dataset, row: int, size_hw: tuple[int, ...]) -> Flags:
    with suppress(DetsanError):  # the card already reports the problem
        if dataset.objects.segmentation.lengths[row]:
            mask: Flags = load_masks(dataset, [row], size_hw)[0]
            return mask
    return np.zeros((0, 0), bool)


def _class_counts(dataset: Dataset) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {name: defaultdict(int) for name in dataset.class_names}
    for split, images in dataset.splits.items():
        labels = dataset.objects.label[np.isin(dataset.objects.image, images)]
        tally = np.bincount(labels[labels >= 0], minlength=len(dataset.class_names))
        for name, count in zip(dataset.class_names, tally.tolist(), strict=True):
            counts[name][split] += count
    return counts
