"""The file overlay of a rehearsal: the script's changes go to a scratch folder.

The script sees what it wrote, renamed and deleted, in all its processes, and the real files are
never changed. New folders are really created, so that native code can write into them; the
launcher removes those that stay empty.
"""

from detsan.runtime.overlay.functions import Overlay
from detsan.runtime.overlay.layers import cache_folders, remove_empty_folders, written_folders

__all__ = ["Overlay", "cache_folders", "remove_empty_folders", "written_folders"]
