"""Compares what two COCO files say about the images that both list."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from detsan.datasets.builder import Columns
from detsan.datasets.table import NO_ID, Texts


class Version(NamedTuple):
    """One file's annotations of one image, in no order."""

    objects: Counter[int]  # hashes of their classes, boxes and masks
    flaws: Counter[int]  # hashes of their boxes, missing fields and bad ids


def versions_of(
    images: Sequence[int], blocks: Iterable[tuple[Columns, Texts]]
) -> defaultdict[int, Version]:
    """Summarize the objects of these images. Each block holds those of one file."""
    versions = defaultdict[int, Version](lambda: Version(Counter(), Counter()))
    for columns, masks in blocks:
        rows = np.flatnonzero(np.isin(columns["image"], images))
        ids, uses = np.unique(columns["id"], return_counts=True)
        has_bad_id = np.isin(columns["id"][rows], ids[(ids == 0) | (uses > 1) & (ids != NO_ID)])
        fields = (columns[n][rows].tolist() for n in ("image", "category_id", "crowd", "lacks"))
        for row, is_bad, image, category, crowd, lacks in zip(
            rows.tolist(), has_bad_id.tolist(), *fields, strict=True
        ):
            box, mask = columns["boxes"][row].tobytes(), masks.raw(row).translate(None, b" \t\r\n")
            versions[image].objects[hash((category, crowd, box, mask))] += 1
            if lacks or is_bad:
                versions[image].flaws[hash((box, lacks, is_bad))] += 1
    return versions
