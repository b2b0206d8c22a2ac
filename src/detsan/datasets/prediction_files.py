"""Reads predictions: a COCO results file, detsan's predictions.json, or YOLO text files."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from pycocotools import mask as rle

from detsan.datasets import text
from detsan.datasets.folders import Listing, name_of
from detsan.datasets.limits import MAX_JSON_BYTES
from detsan.datasets.read import gc_paused
from detsan.datasets.yolo.rows import polygon_box, read_numbers
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.targets import BoxConvention

Row = tuple[float, ...]  # the class id, the score, and the box

_NAMES_FILE = "classes.txt"
_NO_SCORE = 1.0


@dataclass
class PredictedImage:
    id: str | None = None
    file: str | None = None  # of the image, or of its YOLO predictions
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class PredictionFile:
    path: Path
    convention: BoxConvention
    images: list[PredictedImage]
    class_names: Mapping[int, str] = field(default_factory=dict)  # by id, if the file gives them
    lists_every_image: bool = False  # even those in which nothing was found
    has_scores: bool = True


class _Result(msgspec.Struct):
    image_id: int | str
    category_id: int
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: Any = None
    file_name: str | None = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _Document(msgspec.Struct):
    annotations: list[_Result]
    images: list[_Image] = []
    categories: list[_Category] = []
    info: Any = None


def read_predictions(path: str | Path) -> PredictionFile:
    """Raises DetsanError at the first record that cannot be read, since AP needs them all."""
    path = Path(os.path.expanduser(path))
    if not path.exists():
        raise DetsanError(f"there is no file or folder {path}")
    if (path / "predictions.json").is_file():
        path /= "predictions.json"
    if path.suffix.lower() == ".txt":
        raise DetsanError(f"{path} is one file of predictions. Give its folder.")
    with gc_paused():
        return _read_yolo(path) if path.is_dir() else _read_coco(path)


def _read_coco(path: Path) -> PredictionFile:
    document = _read_document(path)
    images: dict[str, PredictedImage] = defaultdict(PredictedImage)
    for image in document.images:
        images[str(image.id)] = PredictedImage(str(image.id), image.file_name)
    for position, result in enumerate(document.annotations):
        if (box := result.bbox or _mask_box(result.segmentation)) is None:
            raise DetsanError(f"result {position} of {path} has no bbox, and no mask in RLE")
        predicted = images[str(result.image_id)]
        predicted.id, predicted.file = str(result.image_id), predicted.file or result.file_name
        predicted.rows.append((result.category_id, result.score, *box))
    return PredictionFile(
        path,
        BoxConvention("xywh"),
        list(images.values()),
        {category.id: category.name for category in document.categories},
        lists_every_image=bool(document.images),
    )


def _read_document(path: Path) -> _Document:
    try:
        # Unlike msgspec, the standard parser takes the NaN that it writes for a diverged model.
        content = json.loads(text.read_text(path, MAX_JSON_BYTES))
        found: Any = msgspec.convert(content, list[_Result] | _Document, strict=False)
    except json.JSONDecodeError as error:
        raise DetsanError(f"{path}:{error.lineno} is not valid JSON: {error.msg}") from error
    except (msgspec.ValidationError, RecursionError) as error:
        raise DetsanError(
            f"{path} is not a list of COCO results, each with image_id, category_id, bbox and "
            f"score: {error}"
        ) from error
    return _Document(found) if isinstance(found, list) else found


def _mask_box(mask: Any) -> list[float] | None:
    if not (isinstance(mask, dict) and isinstance(mask.get("counts"), str) and "size" in mask):
        return None
    return rle.toBbox(mask).tolist()  # type: ignore[no-any-return]


def _read_yolo(folder: Path) -> PredictionFile:
    files = [file for file in Listing(folder).with_suffix(".txt") if name_of(file) != _NAMES_FILE]
    if not files:
        raise DetsanError(f"{folder} holds no predictions.json, and no YOLO .txt files")
    tables = {file: _read_rows(folder / file) for file in files}
    every_row = [row for rows in tables.values() for row in rows]
    is_score_second = _is_score_second(every_row)
    images = [
        PredictedImage(file=file, rows=[_yolo_row(row, is_score_second) for row in rows])
        for file, rows in tables.items()
    ]
    names = folder / _NAMES_FILE
    lines = text.numbered_lines(text.read_text(names)) if names.is_file() else []
    return PredictionFile(
        folder,
        BoxConvention("cxcywh", relative=True),
        images,
        {number: name for number, (_, name) in enumerate(lines)},
        has_scores=all(len(row) % 2 == 0 for row in every_row),
    )


def _read_rows(path: Path) -> list[list[float]]:
    rows = []
    for number, line in text.numbered_lines(text.read_text(path)):
        try:
            category, values = read_numbers(line)
        except text.InvalidRecordError as error:
            raise DetsanError(f"{path}:{number}: {error}") from error
        if len(values) < 4:
            raise DetsanError(
                f"{path}:{number}: a row has {counted(len(values) + 1, 'value')}, but a "
                "prediction has 6: class, x, y, width, height and score"
            )
        rows.append([category, *values])
    return rows


def _is_score_second(rows: list[list[float]]) -> bool:
    """Ultralytics writes the score last, and many scoring tools want it after the class.

    Only one of the two readings gives boxes that lie inside their images.
    """
    boxes = [row for row in rows if len(row) == 6]
    last, second = (sum(_is_inside(*row[n : n + 4]) for row in boxes) for n in (1, 2))
    return second > last + 0.1 * len(boxes)


def _is_inside(x: float, y: float, width: float, height: float) -> bool:
    return abs(x - 0.5) + width / 2 <= 0.51 and abs(y - 0.5) + height / 2 <= 0.51


def _yolo_row(row: list[float], is_score_second: bool) -> Row:
    category, *values = row
    score = values.pop(0 if is_score_second else -1) if len(values) % 2 else _NO_SCORE
    return category, score, *(values if len(values) == 4 else polygon_box(values))
