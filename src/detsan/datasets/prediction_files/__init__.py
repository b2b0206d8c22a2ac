"""Reads predictions: a COCO results file, detsan's predictions.json, or YOLO text files."""

import os
from pathlib import Path

from detsan.datasets.prediction_files.coco import read_coco
from detsan.datasets.prediction_files.table import PredictedImage, PredictionFile, RowLayout
from detsan.datasets.prediction_files.yolo import read_yolo
from detsan.datasets.read import gc_paused
from detsan.errors import DetsanError

__all__ = ["PredictedImage", "PredictionFile", "RowLayout", "read_predictions"]


def read_predictions(path: str | Path) -> PredictionFile:
    """Read a file or a folder. Raises DetsanError at the first bad record, since AP needs all."""
    path = Path(os.path.expanduser(path))
    if not path.exists():
        raise DetsanError(f"there is no file or folder {path}")
    if (path / "predictions.json").is_file():
        path /= "predictions.json"
    if path.suffix.lower() == ".txt":
        raise DetsanError(f"{path} is one file of predictions. Give its folder.")
    with gc_paused():
        return read_yolo(path) if path.is_dir() else read_coco(path)
