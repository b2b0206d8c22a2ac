"""Reads a folder of YOLO text files, with one file of predictions per image."""

from array import array
from bisect import bisect_right
from pathlib import Path

import numpy as np

from detsan.datasets import text
from detsan.datasets.folders import Listing, name_of
from detsan.datasets.formats.yolo.config import NAME_FILES, find_names
from detsan.datasets.formats.yolo.rows import read_numbers
from detsan.datasets.prediction_files.layouts import Numbers, possible_layouts
from detsan.datasets.prediction_files.table import PredictedImage, PredictionFile
from detsan.detection.targets.objects import BoxConvention, Integers
from detsan.errors import DetsanError
from detsan.findings import counted


def read_yolo(folder: Path) -> PredictionFile:
    texts = Listing(folder).with_suffix(".txt")
    name_files = [file for file in texts if name_of(file).lower() in NAME_FILES]
    files = [file for file in texts if name_of(file).lower() not in NAME_FILES]
    if not files:
        raise DetsanError(f"{folder} holds no predictions.json, and no YOLO .txt files")
    images, labels, lengths, values = [], array("q"), array("q"), array("d")
    for file in files:
        first = len(labels)
        for number, line in text.numbered_lines(text.read_text(folder / file)):
            try:
                label, row = read_numbers(line)
            except text.InvalidRecordError as error:
                raise DetsanError(f"{folder / file}:{number}: {error}") from error
            labels.append(label)
            lengths.append(len(row))
            values.fromlist(row)
        images.append(PredictedImage(None, file, range(first, len(labels))))
    numbers = Numbers(np.asarray(values), np.asarray(lengths))
    if not (layouts := possible_layouts(numbers)):
        raise _no_layout(folder, images, numbers.lengths)
    return PredictionFile(
        folder,
        BoxConvention("cxcywh", relative=True),
        images,
        np.asarray(labels),
        layouts,
        find_names(Listing(folder, name_files)),
    )


def _no_layout(folder: Path, images: list[PredictedImage], lengths: Integers) -> DetsanError:
    """Return an error that names the first row that is too short, or unlike most others."""

    def describe(row: int) -> str:
        image = images[bisect_right([each.rows[-1] for each in images], row - 1)]
        path = folder / image.name
        line, _ = text.numbered_lines(text.read_text(path))[row - image.rows[0]]
        return f"{path}:{line}: a row has {counted(int(lengths[row]) + 1, 'value')}"

    images = [image for image in images if image.rows]
    if (lengths < 4).any():
        needed = "a prediction has 6: class, x, y, width, height and score"
        return DetsanError(f"{describe(int((lengths < 4).argmax()))}, but {needed}")
    usual = int(np.bincount(lengths).argmax())
    return DetsanError(
        f"{describe(int(((lengths - usual) % 2).argmax()))}, but other rows have {usual + 1:,}. "
        "Either every row has a score, or none has"
    )
