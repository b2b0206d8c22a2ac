"""TEMPORARY: an old import path, which plans/datasets.sh deletes."""

from detsan.datasets.images.arrays import PERCENTILES, Normalization, Values, to_bytes

__all__ = ["PERCENTILES", "Normalization", "Values", "to_bytes"]
