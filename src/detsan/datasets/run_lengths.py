"""TEMPORARY: an old import path, which plans/datasets.sh deletes."""

from detsan.datasets.segmentation import Rle, extents_of

__all__ = ["Rle", "extents_of"]
