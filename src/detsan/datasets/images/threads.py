"""TEMPORARY: an old import path, which plans/datasets.sh deletes."""

from detsan.datasets.images.files import in_threads

__all__ = ["in_threads"]
