"""Writes a repaired copy of a dataset. Nothing here imports torch or writes to the source.

`check` finds the problems, `fixers` say how to fix each rule, and a format's editor turns that into
text edits. `repair` runs these steps, and `conversion` writes their result in another format.
"""

from detsan.datasets.fix.conversion import convert
from detsan.datasets.fix.repair import EDITORS, Repair, RepairJob, preview, write_copy
from detsan.datasets.formats.editing.edits import CHANGE_LIST, Change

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
