"""The files that `detsan predict` writes."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detsan.datasets.pixels import Pixels
from detsan.drawing import draw_objects
from detsan.drawing.objects import mask_layer
from detsan.errors import DetsanError
from detsan.files import replacing, write_atomically
from detsan.models import Detections
from detsan.training.evaluation.counts import DEFAULT_MIN_SCORE
from detsan.training.evaluation.records import Record, numbered, to_records, with_score
from detsan.training.prediction.objects import Prediction
from detsan.training.settings import Category

FORMAT = 1
JSON, PICTURES, CSV, LABEL_MAPS, YOLO = (
    "predictions.json",
    "pictures",
    "objects.csv",
    "label_maps",
    "yolo",
)
_CLAIMS = ".detsan-predict"  # lists the outputs that are ours, even if a call was interrupted
_PICTURE_SIDES_PX = (512, 8192)
_CSV_COLUMNS = ("image", "object", "class", "score", "x1", "y1", "x2", "y2", "area")


class Outputs:
    """Writes the results of one call, and replaces files of the same names from an earlier one."""

    def __init__(
        self,
        out: Path,
        extras: Collection[str],
        categories: Sequence[Category],
        min_score: float | None,
    ) -> None:
        """`extras` are any of CSV, LABEL_MAPS and YOLO."""
        self.folder, self._categories = out, categories
        self.written = [JSON, PICTURES, *extras]
        self._kept_score = min_score or 0.0
        self.shown_score = DEFAULT_MIN_SCORE if min_score is None else min_score
        self._ours = self._earlier_outputs()
        for name in self.written[1:]:
            if (out / name).exists() and name not in self._ours:
                raise DetsanError(f"{out / name} would be overwritten: choose another folder")
        self._ours.update(self.written)
        self._class_names = [category.name for category in categories]
        self._records: list[Record] = []
        self.images: list[Record] = []
        self.rows: list[tuple[object, ...]] = []  # one for each object that is shown
        self.unreadable: list[str] = []

    def holds(self, file: Path) -> bool:
        return any(file.resolve().is_relative_to((self.folder / n).resolve()) for n in self._ours)

    def add(self, name: str, stem: str, pixels: Pixels, detections: Detections, tiles: int) -> None:
        """Take one image's detections, and write its own files, which are named after `stem`."""
        if not self.images:
            write_atomically(self.folder / _CLAIMS, "\n".join(sorted(self._ours)) + "\n")
        image_id, (height, width) = len(self.images) + 1, pixels.shape[:2]
        image = {"id": image_id, "file_name": name, "height": height, "width": width}
        self.images.append(image | {"tiles": tiles} if tiles > 1 else image)
        kept = with_score(detections, self._kept_score)
        records = to_records(kept, image_id, (height, width), [c.id for c in self._categories])
        self._records += records

        shown = with_score(kept, self.shown_score)
        objects = Prediction(shown, (height, width), self._class_names)
        for n, class_name in enumerate(objects.names):
            box = objects.boxes[n].astype(float).round(2).tolist()
            score, area = records[n]["score"], records[n]["area"]
            self.rows.append((_as_text(name), n + 1, _as_text(class_name), score, *box, area))
        with replacing(self.folder / PICTURES / f"{stem}.jpg") as partial:
            _picture(pixels, shown, objects.names).save(partial, "JPEG", quality=92, subsampling=0)
        if LABEL_MAPS in self.written and (numbers := objects.label_map) is not None:
            with replacing(self.folder / LABEL_MAPS / f"{stem}.tif") as partial:
                Image.fromarray(numbers).save(partial, "TIFF", compression="tiff_adobe_deflate")
        if YOLO in self.written:
            write_atomically(self.folder / YOLO / f"{stem}.txt", _yolo_text(kept, (height, width)))

    def finish(self) -> dict[str, Any]:
        """Write the files that cover all images, and return the COCO document."""
        if CSV in self.written:
            table = io.StringIO()
            csv.writer(table, lineterminator="\n").writerows([_CSV_COLUMNS, *self.rows])
            write_atomically(self.folder / CSV, table.getvalue())
        if YOLO in self.written:
            lines = "".join(f"{' '.join(name.split())}\n" for name in self._class_names)
            write_atomically(self.folder / YOLO / "classes.txt", lines)
        document = {
            "info": {"format": FORMAT, "unreadable": self.unreadable},
            "images": self.images,
            "categories": [{"id": each.id, "name": each.name} for each in self._categories],
            "annotations": numbered(self._records),
        }
        write_atomically(self.folder / JSON, json.dumps(document) + "\n")
        return document

    def _earlier_outputs(self) -> set[str]:
        claims = self.folder / _CLAIMS
        listed = set(claims.read_text("utf-8").split()) if claims.is_file() else set()
        return listed | {PICTURES} if (self.folder / JSON).exists() else listed


def output_stems(names: Sequence[str]) -> dict[str, str]:
    """Name each image's outputs: a.png gives a, or a.png if another image has its stem."""
    stems = {name: name.rpartition(".")[0] or name for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())
    uses["classes"] += 1  # YOLO's list of names
    return {name: stem if uses[stem.casefold()] == 1 else name for name, stem in stems.items()}


def _picture(pixels: Pixels, detections: Detections, names: Sequence[str]) -> Image.Image:
    picture = Image.fromarray(pixels)
    for row, (rows, columns, inside) in enumerate(detections.mask_patches(pixels.shape[:2])):
        if inside.any():
            layer = mask_layer(inside.numpy(), row)
            picture.paste(layer, (columns.start, rows.start), layer)
    min_side, max_side = _PICTURE_SIDES_PX
    factor = math.ceil(max(picture.size) / max_side)
    boxes, scores = detections.boxes_xyxy.numpy() / factor, detections.scores.numpy()
    tinted = np.asarray(picture.reduce(factor))
    return draw_objects(tinted, boxes, names, scores=scores, min_side=min_side)


def _yolo_text(detections: Detections, size_hw: tuple[int, int]) -> str:
    corners = detections.boxes_xyxy.double().numpy().reshape(-1, 2, 2) / size_hw[::-1]
    values = np.column_stack(
        [corners.mean(1), corners[:, 1] - corners[:, 0], detections.scores.numpy()]
    )
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
        for label, row in zip(detections.labels.tolist(), values, strict=True)
    )


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
