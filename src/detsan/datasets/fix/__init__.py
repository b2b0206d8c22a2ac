"""Writes a repaired copy of a dataset. Nothing here imports torch or writes to the source.

`lint` finds the problems. `safe` and `unsafe` say how to fix each rule, the editors in `formats`
turn that into text edits, and `working_copy` applies them. `repair` runs these steps, and
`conversion` writes their result in another format.
"""

from detsan.datasets.fix.changes import CHANGE_LIST, Change, Repair
from detsan.datasets.fix.conversion import convert
from detsan.datasets.fix.formats import EDITORS
from detsan.datasets.fix.repair import RepairJob, preview, write_copy

__all__ = [
    "CHANGE_LIST",
    "EDITORS",
    "Change",
    "Repair",
    "RepairJob",
    "convert",
    "preview",
    "write_copy",
]
