"""Boxes that are not finite, and that no contract sees: a model's may be unknown, and in
validation the boxes often go only to a metric.

Such a box is wrong whatever its format, and the loader's copy can be read without stalling a GPU.
Other tables hold NaN on purpose, so only those that are plainly boxes are judged.
"""

import math
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from detsan.findings import Finding
from detsan.findings.wording import numbers
from detsan.sanitizer.attribution.batches import ServedBatch
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.engine.engine import Context
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.readback import plain
from detsan.sanitizer.recording.trees import SMALL, children

_WHY = "NaN fails every comparison, so a loss or a metric may silently leave that object out."
_MAX_DEPTH = 4

Row = list[float]


class NonFiniteBoxCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._suspects: weakref.WeakKeyDictionary[ServedBatch, list[Row]] = (
            weakref.WeakKeyDictionary()
        )

    def batch_served(self, batch: ServedBatch) -> None:
        tables = (found for found in _tables(batch.data.tree) if found[1].is_cpu)
        if rows := [row for name, table in tables for row in _lost_boxes(name, table)]:
            self._suspects[batch] = rows

    def went_unnoticed(self, calls: list[Call]) -> None:
        """These calls have ended well. A NaN that reaches a contract or the loss is an error."""
        finder, reporter = self._context.finder, self._context.reporter
        if not self._suspects or reporter.report.errors:
            return
        for call in calls:
            batch = finder.batch_of(call)
            if batch is None or not (rows := self._suspects.pop(batch, None)):
                continue
            # Unless a module got the box, the script may have dropped it on purpose.
            given = (found for each in calls for found in _tables(each.inputs.tree))
            reached = any(_lost_boxes(*found) for found in given)
            message = f"box {numbers(rows[0][-4:] if len(rows[0]) == 6 else rows[0])} is not finite"
            finding = Finding("box-not-finite", message, "warning" if reached else "note", why=_WHY)
            layout = batch.layout()
            blame = partial(
                finder.at_positions, layout, _owners(layout, rows), "the offending value"
            )
            reporter.submit(PendingFinding(finding, call.stack, blame))
            return


def _tables(node: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each small table of 4 to 6 columns, with the innermost key that it lies under."""
    if isinstance(node, Tensor):
        is_small = node.dim() in (2, 3) and node.numel() <= SMALL
        if is_small and 4 <= node.shape[-1] <= 6 and node.is_floating_point():
            yield name, plain(node)
    elif depth < _MAX_DEPTH:
        for key, child in children(node).items():
            yield from _tables(child, key if isinstance(key, str) else name, depth + 1)


def _lost_boxes(name: str, table: Tensor) -> list[Row]:
    if math.isfinite(table.sum()) or not ("box" in name or _is_yolos(table)):
        return []
    lost = []
    for rows in table.tolist() if table.dim() == 3 else [table.tolist()]:
        while rows and sum(not math.isfinite(value) for value in rows[-1]) >= 4:  # padding
            rows.pop()
        lost += [row for row in rows if not all(map(math.isfinite, row))]
    return lost


def _is_yolos(table: Tensor) -> bool:
    """Rows of a position in the batch, a class, and a box that runs from 0 to 1."""
    if table.dim() != 2 or table.shape[1] != 6:
        return False
    counters, boxes = table[:, :2], table[:, 2:][table[:, 2:].isfinite()]
    is_counted = (counters == counters.round()).all() and (table[:, 0].diff() >= 0).all()
    return bool(is_counted and ((boxes >= 0) & (boxes <= 1)).all() and (boxes % 1).any())


def _owners(layout: Layout, lost: list[Row]) -> set[int]:
    spelled = set(map(str, lost))  # NaN does not equal itself
    return {
        position
        for position in range(layout.size)
        for tensor in layout.tensors_of(position)
        if tensor.dim() in (1, 2) and not tensor.is_meta and tensor.shape[-1] == len(lost[0])
        if spelled.intersection(map(str, tensor.reshape(-1, len(lost[0])).tolist()))
    }
