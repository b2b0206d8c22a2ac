"""The inputs of every fix: one inspection of the working copy, and its format's editor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check.faults import Fault
from detsan.datasets.check.inspection import Inspection
from detsan.datasets.fix.edits import Edit, Fix
from detsan.datasets.fix.formats import Editor
from detsan.detection.targets.objects import Flags, Floats
from detsan.findings import Location

# Until these are fixed, the edges of the annotated image are unknown.
_SIZE_RULES = ("image-size-mismatch", "image-orientation")


@dataclass(frozen=True)
class FixContext:
    inspection: Inspection
    editor: Editor

    @property
    def dataset(self) -> Dataset:
        return self.inspection.dataset

    @cached_property
    def size_hw(self) -> Floats:
        """(N, 2): the size of each object's image."""
        return self.inspection.image_size_hw[self.dataset.objects.image]

    @cached_property
    def size_is_known(self) -> Flags:
        """(M,): whether the loaded image is known to have the size that was annotated."""
        known = np.ones(len(self.dataset.images), bool)
        for fault in self.inspection.faults:
            if fault.table == "images" and fault.defect.rule in _SIZE_RULES:
                known[fault.defect.rows] = False
        return known

    def fix(self, fault: Fault, row: int, action: str, edits: Sequence[Edit]) -> Fix:
        """Build a fix for one row of a fault, in either table."""
        rule, reason, dataset = fault.defect.rule, fault.defect.describe(row), self.dataset
        if fault.table == "images":
            place = Location(self.editor.annotation_file(row) or dataset.images.file[row])
            return Fix(rule, action, reason, place, edits, row)
        place = self.editor.copy.relative(dataset.locate_object(row))
        return Fix(rule, action, reason, place, edits, int(dataset.objects.image[row]), row)

    def drop(self, fault: Fault, row: int) -> Fix:
        return replace(self.fix(fault, row, "drop an object", self.editor.drop(row)), drops=True)

    def leave_out(self, rule: str, reason: str, image: int) -> Fix:
        place, edits = Location(self.dataset.images.file[image]), self.editor.leave_out(image)
        return Fix(rule, "leave out an image", reason, place, edits, image, leaves_out=True)


Fixer = Callable[[FixContext, Fault], Iterator[Fix]]


def rows_of(fault: Fault) -> list[int]:
    return [int(row) for row in fault.defect.rows]
