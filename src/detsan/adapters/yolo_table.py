"""Rows of a class and a box: YOLO's one table of (image, class, box), or one table per image."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.adapters.adapter import Adapter, DetectionBatch
from detsan.adapters.parts import is_array, is_list_of, is_whole, without_padding
from detsan.targets import BoxConvention

_CONVENTION = BoxConvention("cxcywh", relative=True)
_MAX_IMAGES = 1024  # in a batch whose images are not at hand


class YoloTableAdapter(Adapter):
    def parse(self, part: Any) -> DetectionBatch | None:
        if is_array(part, 2) and part.shape[1] == 6:
            return DetectionBatch((), [{"rows": part}], habit=_CONVENTION, unpack=_by_image)
        if is_list_of(part, object) and all(map(_is_table, part)):
            return DetectionBatch((), [{"rows": rows} for rows in part], unpack=split_rows)
        return None


def split_rows(batch: DetectionBatch) -> DetectionBatch | None:
    """Split each image's rows into boxes and labels. The class is the first or the last column.

    Six columns are YOLO's before collation: the first is left free for the image's position.
    """
    tables = [_five_columns(target["rows"]) for target in batch.targets]
    rows = np.concatenate(tables)
    rows = rows[np.isfinite(rows).all(1)]
    if not len(rows):
        is_first = True
    elif is_whole(rows[:, 0]) and is_whole(rows[:, 4]):  # whole pixels, which run higher
        is_first = rows[:, 0].max() <= rows[:, 4].max()
    elif not (is_first := is_whole(rows[:, 0])) and not is_whole(rows[:, 4]):
        return None
    box, label = (slice(1, 5), 0) if is_first else (slice(0, 4), 4)
    targets = [without_padding({"boxes": t[:, box], "labels": t[:, label]}) for t in tables]
    # Rows in pixels are as common as relative ones here, so only those have a habit.
    is_yolo = is_first and len(rows) and np.median(rows[:, box]) <= 1
    return replace(batch, targets=targets, habit=_CONVENTION if is_yolo else None)


def _is_table(rows: Any) -> bool:
    if isinstance(rows, list):
        return all(isinstance(row, list | tuple) and _are_numbers(row) for row in rows)
    return is_array(rows, 1, 2) and (not len(rows) or rows.shape[1:] in ((5,), (6,)))


def _are_numbers(row: Any) -> bool:
    return len(row) == 5 and all(isinstance(value, int | float) for value in row)


def _five_columns(rows: Any) -> NDArray[Any]:
    return np.asarray(rows, float)[:, -5:] if len(rows) else np.zeros((0, 5))


def _by_image(batch: DetectionBatch) -> DetectionBatch | None:
    rows = batch.targets[0]["rows"].astype(float)
    rows = rows[(rows[:, 2:] != 0).any(1) & (rows[:, 0] != -1)]  # without padding
    positions = rows[:, 0]
    if len(rows) and not _is_yolo(rows, len(batch.images) or _MAX_IMAGES):
        return None
    count = len(batch.images) or int(positions.max(initial=0)) + 1
    tables = [rows[positions == position] for position in range(count)]
    return replace(batch, targets=[{"boxes": own[:, 2:], "labels": own[:, 1]} for own in tables])


def _is_yolo(rows: NDArray[Any], image_count: int) -> bool:
    """Other tables have six columns too, such as one row of attributes per image."""
    positions, boxes = rows[:, 0], np.nan_to_num(rows[:, 2:])
    if not (is_whole(rows[:, :2]) and positions.min() >= 0 and positions.max() < image_count):
        return False
    return bool((np.diff(positions) >= 0).all() and not np.isin(boxes, (0, 1)).all())
