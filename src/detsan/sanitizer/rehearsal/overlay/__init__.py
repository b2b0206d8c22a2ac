"""Python's file overlay in a rehearsal: the script's changes go to a scratch folder.

It serves the folders where the sandbox has no overlay mount, and so only refuses writes. The script
sees what it wrote, renamed and deleted, in all its Python processes. New folders are really created
where that is allowed, so that the script can enter them; the launcher removes them again.
"""

from detsan.sanitizer.rehearsal.overlay.functions import Overlay
from detsan.sanitizer.rehearsal.overlay.layers import (
    mirrored,
    remove_empty_folders,
    upper_folder,
    written_folders,
)

__all__ = ["Overlay", "mirrored", "remove_empty_folders", "upper_folder", "written_folders"]
