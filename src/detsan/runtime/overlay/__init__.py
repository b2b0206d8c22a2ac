"""A rehearsal's view of the disk: its own changes lie in a scratch folder, over the real files.

The script sees what it wrote, renamed and deleted, in all its processes, and the real files are
never touched. New folders are made for real, so that native code can write into them; the
launcher removes those that stay empty.
"""

from detsan.runtime.overlay.functions import Overlay
from detsan.runtime.overlay.layers import remove_empty_folders

__all__ = ["Overlay", "remove_empty_folders"]
