"""Layouts that are known by their shape alone: YOLO's tables, and padded stacks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.adapter import (
    RELATIVE_CENTERS,
    Adapter,
    DetectionBatch,
    target_of,
    without_padding,
)
from detsan.detection.adapters.lists import box_label_pairs
from detsan.detection.arrays import is_array, is_float, is_list_of, is_whole
from detsan.detection.boxes import are_relative, exceeds_relative

_POSITION_WORDS = ("batch", "image_i", "img_i")
_MIN_TABLE_COLUMNS = 5  # a position and a box
_MAX_IMAGES = 1024  # in a batch whose images are not at hand
_FRACTION_VOTES = 4  # a fraction at one end says more than a low number at the other
_MIN_SIDE_PX = 8  # whole numbers that stay below this are digits or flags, and no pixels

_MAX_OBJECTS = 1000  # with more rows it holds one encoded target per anchor


class YoloTableAdapter(Adapter):
    """One table with rows of (image, class, box), or one table of (class, box) per image."""

    goes_by_shape = True

    def parse(self, part: Any) -> DetectionBatch | None:
        if is_array(part, 2) and part.shape[1] == 6 and is_float(part):
            return DetectionBatch(
                (), [{"rows": part}], default_convention=RELATIVE_CENTERS, unpack=_by_image
            )
        if is_list_of(part, object) and all(map(_is_table, part)):
            return DetectionBatch((), [{"rows": rows} for rows in part], unpack=_split_rows)
        return None


def _split_rows(batch: DetectionBatch) -> DetectionBatch | None:
    """Split each image's rows into boxes and labels. The class is the first or the last column.

    Six columns are YOLO's before collation: the first is left free for the image's position.
    """
    given = [target["rows"] for target in batch.targets]
    if not all(_leaves_room(rows, position) for position, rows in enumerate(given)):
        _vote(batch.votes, False)
        return None
    tables = list(map(_five_columns, given))
    rows = np.concatenate(tables)
    rows = rows[np.isfinite(rows).all(1) & (rows[:, 1:4] > 0).any(1)]
    if (is_first := _is_class_first(rows, batch.votes)) is None:
        return None
    box, label = (slice(1, 5), 0) if is_first else (slice(0, 4), 4)
    targets = [without_padding({"boxes": t[:, box], "labels": t[:, label]}) for t in tables]
    # Rows in pixels are as common as relative ones here, so only those have a default.
    is_yolo = is_first and len(rows) and are_relative(rows[:, box]).mean() >= 0.5
    default = batch.default_convention or (RELATIVE_CENTERS if is_yolo else None)
    return _if_boxes(replace(batch, targets=targets, default_convention=default))


def _if_boxes(batch: DetectionBatch) -> DetectionBatch | None:
    """Return the batch, if columns that were found by their shape alone can be boxes at all.

    Without images they must lie in 0..1, since any table of measurements could be pixels.
    """
    if len(batch.images) not in (0, len(batch.targets)):
        return None
    boxes = np.concatenate([target["boxes"] for target in batch.targets]).astype(float)
    boxes[~np.isfinite(boxes)] = 0
    if not len(boxes):
        return batch if _is_elected(batch.votes) else None
    if len(batch.images):
        is_plausible = not is_whole(boxes) or boxes.max() >= _MIN_SIDE_PX
    else:
        is_inside = ((boxes >= 0) & ~exceeds_relative(boxes)).all(1)
        is_plausible = not is_whole(boxes) and is_inside.mean() > 0.5
    return batch if _vote(batch.votes, is_plausible) else None


def _vote(votes: Counter[str], are_boxes: bool) -> bool:
    """Count one batch, and return what most say: one may look right or wrong by chance."""
    votes["boxes" if are_boxes else "other"] += 1
    return _is_elected(votes)


def _is_elected(votes: Counter[str]) -> bool:
    return votes["boxes"] > votes["other"] or not votes["other"]


def _is_class_first(rows: NDArray[Any], votes: Counter[str]) -> bool | None:
    """Whether the class is the first column and not the last. None if neither holds classes."""
    first, last = is_whole(rows[:, 0]), is_whole(rows[:, 4])
    if not (first or last):
        _vote(votes, False)
        return None
    if first != last:
        votes["first" if first else "last"] += _FRACTION_VOTES * len(rows)
        return first
    # Whole pixels run higher than classes. But a box at the left edge may have a lower x1.
    is_side = rows[:, 4] > np.maximum(rows[:, 0], rows[:, 3] / 4)
    votes["first"] += int(is_side.sum())
    votes["last"] += int((~is_side).sum())
    return votes["first"] >= votes["last"]


def _leaves_room(rows: Any, position: int) -> bool:
    """Whether a sixth column, if any, is a first one that is free for the image's position."""
    return np.shape(rows)[1:] != (6,) or bool(np.isin(rows[:, 0], (0, position)).all())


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
    if len(rows) and not _is_yolo(rows, len(batch.images)):
        _vote(batch.votes, False)
        return None
    count = len(batch.images) or int(positions.max(initial=0)) + 1
    tables = [rows[positions == position] for position in range(count)]
    targets = [{"boxes": table[:, 2:], "labels": table[:, 1]} for table in tables]
    return _if_boxes(replace(batch, targets=targets))


def _is_yolo(rows: NDArray[Any], image_count: int) -> bool:
    """Whether rows begin with a position and a class. Tables of attributes or tokens do not."""
    return is_whole(rows[:, 1]) and _are_positions(rows[:, 0].tolist(), image_count or _MAX_IMAGES)


def table_positions(table: Any, image_count: int) -> list[int] | None:
    """Return each row's image, if the table's first column holds it. This reads the values."""
    if len(table.shape) != 2 or table.shape[1] < _MIN_TABLE_COLUMNS:
        return None
    column = table[:, 0].tolist()
    # With one row of five per image, the first column may be a class.
    may_be_classes = table.shape == (image_count, 5) and column != list(range(image_count))
    is_valid = _are_positions(column, image_count) and not may_be_classes
    return list(map(int, column)) if is_valid else None


def named_positions(key: Any, value: Any, image_count: int) -> list[int] | None:
    """Return each row's image, if this field holds it as `batch_idx` does. It reads the values."""
    if not (isinstance(key, str) and any(word in key for word in _POSITION_WORDS)):
        return None
    if not is_array(value, 1, 2) or value.shape[1:] not in ((), (1,)):
        return None
    column = value.reshape(-1).tolist()
    return list(map(int, column)) if _are_positions(column, image_count) else None


def _are_positions(values: list[float], image_count: int) -> bool:
    return values == sorted(values) and all(n % 1 == 0 and 0 <= n < image_count for n in values)


class PaddedAdapter(Adapter):
    """Targets padded to one length: (B, N, 5), or (B, N, 4) with labels of (B, N)."""

    goes_by_shape = True

    def parse(self, part: Any) -> DetectionBatch | None:
        if _is_stack(part, 5):
            return DetectionBatch((), [{"rows": part}], unpack=_split_table)
        for boxes, labels in box_label_pairs(part):
            has_labels = is_array(labels, 2, 3) and _is_stack(boxes, 4)
            has_labels = has_labels and labels.shape in (boxes.shape[:2], (*boxes.shape[:2], 1))
            if has_labels or (not isinstance(part, list | tuple) and _is_stack(boxes, 4)):
                columns = target_of(boxes=boxes, labels=labels if has_labels else None)
                is_named = isinstance(part, Mapping)
                return DetectionBatch((), [columns], unpack=_split_columns if is_named else _guess)
        return None


def _is_stack(value: Any, columns: int) -> bool:
    return is_array(value, 3) and value.shape[2] == columns and value.shape[1] <= _MAX_OBJECTS


def _split_table(batch: DetectionBatch) -> DetectionBatch | None:
    return _split_rows(
        replace(batch, targets=[{"rows": rows} for rows in batch.targets[0]["rows"]])
    )


def _guess(batch: DetectionBatch) -> DetectionBatch | None:
    return _if_boxes(_split_columns(batch))


def _split_columns(batch: DetectionBatch) -> DetectionBatch:
    boxes, labels = batch.targets[0]["boxes"], batch.targets[0].get("labels")
    targets = [
        target_of(boxes=rows, labels=None if labels is None else labels[n].reshape(-1))
        for n, rows in enumerate(boxes)
    ]
    return replace(batch, targets=list(map(without_padding, targets)))
