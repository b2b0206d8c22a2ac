"""Deciding from its name and its first bytes whether a file belongs to a detection dataset."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from detsan.decoding import decode

_HEAD_BYTES = 2**20  # a long list of class names may come before the splits
_COCO_SECTION = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_CLASSES_KEY = re.compile(r"^(names|nc)[ \t]*:|^classes[ \t]*=", re.MULTILINE)
# A training config has such a key too, but with more keys under it, or with true or false.
_SPLIT_KEY = re.compile(r"^(train|val|valid)[ \t]*[:=]([ \t]*[^\s#{]|[^\n]*\n\s*- )", re.MULTILINE)
_LABEL_ROW = re.compile(r"\d+(\.0*(e\+0+)?)?(\s+[-+]?[\d.]+(e[-+]?\d+)?){4}", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"labels?", re.IGNORECASE)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".JPG", ".PNG")


def source_of(file: Path, run_start: float) -> Path | None:
    """What to check for an opened file: a COCO file, a YOLO config, or a folder of label files."""
    with suppress(OSError, ValueError):
        # Reading from a named pipe would take the script's data.
        if not file.is_file() or was_written(file, run_start):
            return None
        if file.suffix == ".txt":
            return file.parent if _is_label_file(file) else None
        head = _read_head(file)
        if file.suffix == ".json":  # a file of COCO results is a list
            return file if head.startswith("{") and _COCO_SECTION.search(head) else None
        return file if _CLASSES_KEY.search(head) and _SPLIT_KEY.search(head) else None
    return None


def was_written(file: Path, run_start: float) -> bool:
    """Whether the file was written, copied or renamed during the run, by any program."""
    status = os.stat(file)
    # An unpacked archive may have modification times in the future.
    return status.st_ctime > run_start or run_start < status.st_mtime <= time.time()


def _is_label_file(file: Path) -> bool:
    """Rows of five numbers, in a `labels` folder or next to an image of the same name.

    Longer rows may be polygons, keypoints, tracks or predictions. Only a config can tell which.
    """
    in_labels = any(map(_LABEL_FOLDER.fullmatch, file.parent.parts[-2:]))
    if not (in_labels or any(file.with_suffix(suffix).exists() for suffix in _IMAGE_SUFFIXES)):
        return False
    first_row = _read_head(file).partition("\n")[0].strip()
    return bool(_LABEL_ROW.fullmatch(first_row)) if first_row else in_labels


def _read_head(file: Path) -> str:
    with open(file, "rb") as stream:
        return decode(stream.read(_HEAD_BYTES)).replace("\r", "\n").lstrip()
