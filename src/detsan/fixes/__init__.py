"""Writing a repaired copy of a dataset. Nothing here imports torch, or writes to the source.

`lint` says what is wrong. `remedies` (safe) and `guesses` (unsafe) say what to do about each rule,
the editors in `formats` turn that into splices of text, and `draft` makes them in the copy.
`repairing` joins these.
"""

from detsan.fixes.changes import CHANGE_LIST, Change, Repair
from detsan.fixes.repairing import Request, preview, write_copy

__all__ = ["CHANGE_LIST", "Change", "Repair", "Request", "preview", "write_copy"]
