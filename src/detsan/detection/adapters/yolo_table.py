"""Rows of a class and a box: YOLO's one table of (image, class, box), or one table per image."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.parts import is_array, is_list_of, is_whole, without_padding
from detsan.detection.targets import BoxConvention
from detsan.detection.targets.inference import MAX_RELATIVE
from detsan.detection.targets.layout import is_float

_CONVENTION = BoxConvention("cxcywh", relative=True)
_MAX_IMAGES = 1024  # in a batch whose images are not at hand
_FRACTION_VOTES = 4  # a fraction at one end says more than a low number at the other
_MIN_SIDE_PX = 8  # whole numbers that stay below this are digits or flags, and no pixels


class YoloTableAdapter(Adapter):
    goes_by_shape = True

    def parse(self, part: Any) -> DetectionBatch | None:
        if is_array(part, 2) and part.shape[1] == 6 and is_float(part):
            return DetectionBatch((), [{"rows": part}], habit=_CONVENTION, unpack=_by_image)
        if is_list_of(part, object) and all(map(_is_table, part)):
            return DetectionBatch((), [{"rows": rows} for rows in part], unpack=split_rows)
        return None


def split_rows(batch: DetectionBatch) -> DetectionBatch | None:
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
    # Rows in pixels are as common as relative ones here, so only those have a habit.
    is_yolo = is_first and len(rows) and np.median(rows[:, box]) <= 1
    habit = batch.habit or (_CONVENTION if is_yolo else None)
    return if_boxes(replace(batch, targets=targets, habit=habit))


def if_boxes(batch: DetectionBatch) -> DetectionBatch | None:
    """The batch, if columns that were found by their shape alone can be boxes at all.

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
        is_inside = ((boxes >= 0) & (boxes <= MAX_RELATIVE)).all(1)
        is_plausible = not is_whole(boxes) and is_inside.mean() > 0.5
    return batch if _vote(batch.votes, is_plausible) else None


def _vote(votes: Counter[str], are_boxes: bool) -> bool:
    """Most batches decide, since one may look right or wrong by chance."""
    votes["boxes" if are_boxes else "other"] += 1
    return _is_elected(votes)


def _is_elected(votes: Counter[str]) -> bool:
    return votes["boxes"] > votes["other"] or not votes["other"]


def _is_class_first(rows: NDArray[Any], votes: Counter[str]) -> bool | None:
    """None if neither end of the rows holds classes."""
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
    """False for other tables of six columns, such as a box, a class and a weight."""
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
    targets = [{"boxes": own[:, 2:], "labels": own[:, 1]} for own in tables]
    return if_boxes(replace(batch, targets=targets))


def _is_yolo(rows: NDArray[Any], image_count: int) -> bool:
    """Other tables have six columns too, such as one row of attributes or tokens per image."""
    positions = rows[:, 0]
    if not is_whole(rows[:, :2]) or positions.min() < 0 or (np.diff(positions) < 0).any():
        return False
    return bool(positions.max() < (image_count or _MAX_IMAGES))
