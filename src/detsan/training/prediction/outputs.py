"""The files that `detsan predict` writes."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from detsan.datasets.pixels import Pixels
from detsan.detection.boxes import from_xyxy
from detsan.files import as_csv_text, replacing, write_atomically
from detsan.training.models import Detections
from detsan.training.prediction.folder import (
    CLASSES,
    CSV,
    CSV_COLUMNS,
    JPEG_OPTIONS,
    JSON,
    LABEL_MAPS,
    PICTURES,
    TIFF_COMPRESSION,
    YOLO,
    OutputFolder,
    class_list,
)
from detsan.training.prediction.result import Prediction, draw_on
from detsan.training.settings import RunCategory
from detsan.training.validation import Record, Thresholds, numbered, to_records, with_score

FORMAT = 1


class Outputs:
    """Writes the results of one call, and replaces files of the same names from an earlier one."""

    def __init__(
        self, folder: OutputFolder, categories: Sequence[RunCategory], thresholds: Thresholds
    ) -> None:
        self._folder, self._categories = folder, categories
        self._thresholds = thresholds
        self._class_names = [category.name for category in categories]
        self._records: list[Record] = []
        self.images: list[Record] = []
        self.rows: list[tuple[object, ...]] = []  # one for each object that is shown
        self.unreadable: list[str] = []

    def add(self, name: str, stem: str, pixels: Pixels, detections: Detections, tiles: int) -> None:
        """Take one image's detections, and write its own files, which are named after `stem`."""
        if not self.images:
            self._folder.claim()
        image_id, (height, width) = len(self.images) + 1, pixels.shape[:2]
        image = {"id": image_id, "file_name": name, "height": height, "width": width}
        self.images.append(image | {"tiles": tiles} if tiles > 1 else image)
        min_scores = self._thresholds.by_label
        kept = with_score(detections, min_scores) if self._thresholds.is_given else detections
        records = to_records(kept, image_id, (height, width), [c.id for c in self._categories])
        self._records += records

        objects = Prediction(detections, (height, width), self._class_names, min_scores)
        labeled = zip(records, kept.labels.tolist(), strict=True)
        shown_records = [each for each, label in labeled if each["score"] >= min_scores[label]]
        for n, (class_name, record) in enumerate(zip(objects.names, shown_records, strict=True)):
            box = objects.boxes[n].astype(float).round(2).tolist()
            score, area = record["score"], record["area"]
            self.rows.append((as_csv_text(name), n + 1, as_csv_text(class_name), score, *box, area))
        if PICTURES in self._folder.written:
            with replacing(self._folder.file(PICTURES, stem)) as partial:
                draw_on(pixels, objects).save(partial, "JPEG", **JPEG_OPTIONS)
        if LABEL_MAPS in self._folder.written and (numbers := objects.label_map) is not None:
            with replacing(self._folder.file(LABEL_MAPS, stem)) as partial:
                Image.fromarray(numbers).save(partial, "TIFF", compression=TIFF_COMPRESSION)
        if YOLO in self._folder.written:
            write_atomically(self._folder.file(YOLO, stem), _yolo_text(kept, (height, width)))

    def finish(self) -> dict[str, Any]:
        """Write the files that cover all images, and return the COCO document."""
        if CSV in self._folder.written:
            table = io.StringIO()
            csv.writer(table, lineterminator="\n").writerows([CSV_COLUMNS, *self.rows])
            write_atomically(self._folder.path / CSV, table.getvalue())
        if YOLO in self._folder.written:
            write_atomically(self._folder.path / CLASSES, class_list(self._class_names))
        document = {
            "info": {
                "format": FORMAT,
                "unreadable": self.unreadable,
                "min_scores": list(self._thresholds.by_label),
            },
            "images": self.images,
            "categories": [{"id": each.id, "name": each.name} for each in self._categories],
            "annotations": numbered(self._records),
        }
        write_atomically(self._folder.path / JSON, json.dumps(document) + "\n")
        return document


def _yolo_text(detections: Detections, size_hw: tuple[int, int]) -> str:
    corners = detections.boxes_xyxy.double().numpy() / np.tile(size_hw[::-1], 2)
    values = np.column_stack([from_xyxy(corners, "cxcywh"), detections.scores.numpy()])
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
        for label, row in zip(detections.labels.tolist(), values, strict=True)
    )
