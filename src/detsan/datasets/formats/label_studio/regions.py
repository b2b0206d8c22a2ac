"""Reads the results of one annotation. Lengths are percentages of the image's width and height."""

from typing import Any

import numpy as np

from detsan.datasets.formats.drawn import Place, Sheet, shapes
from detsan.datasets.formats.drawn.sheets import UNNAMED_CLASS, fields_of
from detsan.datasets.formats.label_studio.brush import decode_brush
from detsan.datasets.formats.label_studio.tasks import Results, is_region
from detsan.datasets.text import InvalidRecordError
from detsan.findings import Finding


def add_regions(sheet: Sheet, results: Results, task: int) -> None:
    """Add each region once. Its class and its other fields may be separate results with its id."""
    regions: dict[str, tuple[Place, dict[str, Any]]] = {}
    for position, result in results:
        with sheet.reading(place := Place(position, id=task)):
            value = fields_of(fields_of(result, "a result").get("value", {}), "a result's value")
            _, region = regions.setdefault(str(result.get("id") or position), (place, {}))
            if "labels" in region and isinstance(value.get("labels"), list):  # a second <Labels>
                region[f"{position} labels"] = value["labels"]
            region |= value | region
    for place, region in regions.values():
        if is_region(region):
            with sheet.reading(place):
                _add_region(sheet, region, place)


def _add_region(sheet: Sheet, region: dict[str, Any], place: Place) -> None:
    if "keypointlabels" in region or not (shape := _read_shape(region, sheet.size_hw)):
        sheet.skip("keypoint" if "x" in region else "vector or bitmask", place)
        return
    lists = [names for key, names in region.items() if key.endswith("labels")]
    # A project with a plain <Rectangle> has no labels, or asks for the class with <Choices>.
    if not lists and region.get("choices"):
        lists = [region["choices"]]
        message = "a region has no label, so its class is taken from its choices"
        advice = "If the choices are no classes, give each region a label."
        sheet.findings.append(
            (place, Finding("annotation-unread", message, "warning", help=advice))
        )
    names = [name for names in lists if isinstance(names, list) for name in names]
    sheet.add(names[0] if names else None if lists else UNNAMED_CLASS, shape, place)
    if len(names) > 1:
        message = f"a region has {len(names)} labels, and only the first is read: {names[0]!r}"
        note = Finding("annotation-unread", message, help="Give each region one label.")
        sheet.findings.append((place, note))


def _read_shape(region: dict[str, Any], size_hw: shapes.Size) -> shapes.Shape | None:
    if "rle" in region:
        rows, columns = shapes.whole_size(size_hw)
        return shapes.painted(decode_brush(region["rle"], rows, columns), (0, 0, columns), size_hw)
    scale_xy = np.array(size_hw[::-1]) / 100
    if not (scale_xy > 0).all():
        message = "a region has no original_width and original_height, and its image is unreadable"
        raise InvalidRecordError("missing-size", message)

    def pixels(across: str, down: str) -> list[float]:
        percentages = [shapes.number(region.get(name), name) for name in (across, down)]
        return list(map(float, (scale_xy * percentages).round(6)))

    degrees = shapes.number(region.get("rotation") or 0, "rotation")
    if "points" in region:
        return shapes.polygon(shapes.points_of(region["points"]) * scale_xy)
    if "radiusX" in region:
        return shapes.ellipse(*[*pixels("x", "y"), *pixels("radiusX", "radiusY"), degrees])
    if "height" in region or "rectanglelabels" in region:
        (x, y), (width, height) = pixels("x", "y"), pixels("width", "height")
        return shapes.rectangle((x, y, x + width, y + height), degrees, (x, y))
    return None
