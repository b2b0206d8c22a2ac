"""Reads Label Studio's JSON and JSON-MIN exports: a list of tasks, each with its images.

Lengths are percentages of the image's width and height.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, unquote

import numpy as np

from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, folded, name_of
from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import find_by_head
from detsan.datasets.formats.reading.parsed_images import (
    UNNAMED_CLASS,
    ParsedImage,
    Place,
    build_dataset,
    fields_of,
    items_of,
)
from detsan.datasets.formats.reading.spreadsheets import column_key
from detsan.datasets.pixels import UnreadableImageError, read_pixels
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.detection.arrays import Integers
from detsan.findings import Finding

_Results = list[tuple[int, Any]]  # each with its position in the annotation

_TRAITS = Traits(record="task {id}, result[{position}]")
_KEY = re.compile(
    r'"(completed_by|from_name|file_upload|annotation_id|(rectangle|polygon|brush)labels)"\s*:'
    r'|"format"\s*:\s*"rle"'  # in JSON-MIN, a long brush comes before the other keys
)
_UPLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}(-|__)")
_GEOMETRY = ("x", "points", "rle", "vertices", "imageDataURL")
_MEASURES = (*_GEOMETRY, "y", "width", "height", "radiusX", "radiusY")
_USUAL_KEY = "image"
_CHANNELS = 4  # a brush's mask is a stream of bits with the runs of an RGBA image


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".json",), _KEY.search)


def read_label_studio(request: ReadRequest) -> Dataset:
    builder, images = Builder(request.listing.root, request.every_version), _Images(request.listing)

    def parse(file: str) -> list[ParsedImage]:
        content = builder.read_json(file)
        tasks = _full_tasks(content if isinstance(content, list) else [content])
        chosen = [_Task(entry, position) for position, entry in enumerate(tasks)]
        targets = {t for task in chosen for t in map(_target_of, task.results) if t is not None}
        return [parsed for task in chosen for parsed in task.parsed_images(targets, images)]

    parsed_images = builder.parse_files("label-studio", request.files, parse)
    return build_dataset(builder, request.listing, "label-studio", _TRAITS, parsed_images)


class _Images:
    """Turns the address of an image on the server into a path that `locate` can find."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._originals = {_as_uploaded(name): name for name in map(name_of, listing.images)}

    def path_of(self, address: str) -> str:
        path, _, query = address.partition("?")
        path = as_posix(parse_qs(query).get("d", [unquote(path)])[0])  # local storage uses ?d=
        name = name_of(path)
        if not self._listing.named(name):
            # An upload gets a random prefix, and loses its spaces and punctuation.
            name = self._originals.get(folded(_UPLOAD_PREFIX.sub("", name)), name)
        return name if "/upload/" in path or name != name_of(path) else path

    def size_of(self, path: str) -> tuple[int | None, int | None]:
        for file in self._listing.named(path)[:1]:
            with suppress(UnreadableImageError):
                height, width = read_pixels(self._listing.root / file).shape[:2]
                return height, width
        return None, None


def _as_uploaded(name: str) -> str:
    return re.sub(r"[^-\w.]", "", folded(name).replace(" ", "_"))


class _Task:
    """A task's data, and the results of the annotation that is read."""

    def __init__(self, entry: Any, position: int) -> None:
        written = entry.get("id") if isinstance(entry, dict) else None
        number = written if isinstance(written, int) and abs(written) < 2**62 else position
        self._place = Place(0, id=number)
        self._whole = ParsedImage("")  # for the findings about all of its images
        self._data: dict[str, Any] | None = None
        self.results: list[Any] = []
        with self._whole.reading(self._place):
            self._data = fields_of(fields_of(entry, "a task")["data"], "a task's data")
            self.results = _choose_results(self._whole, entry, self._place)

    def parsed_images(self, targets: set[str], images: _Images) -> list[ParsedImage]:
        if self._data is not None:
            with self._whole.reading(self._place):
                grouped = _by_image(self._data, self.results, targets)
                return [self._parsed_image(images, *item) for item in grouped.items()]
        return [self._whole]

    def _parsed_image(self, images: _Images, address: str, results: _Results) -> ParsedImage:
        parsed = ParsedImage(images.path_of(address), lost_objects=self._whole.lost_objects)
        parsed.findings += self._whole.findings
        sized = [r for _, r in results if isinstance(r, dict) and r.get("original_width")]
        if sized:
            parsed.declare_size(sized[0].get("original_height"), sized[0]["original_width"])
        elif results:
            parsed.declare_size(*images.size_of(parsed.image))
        _add_regions(parsed, results, self._place.id)
        return parsed


def _choose_results(parsed: ParsedImage, task: dict[str, Any], place: Place) -> list[Any]:
    """Return the results of the annotation marked as ground truth, or else of the latest."""
    written = task.get("annotations") or task.get("completions") or []
    annotations = [fields_of(a, "an annotation") for a in items_of(written, '"annotations"')]
    annotations = [a for a in annotations if not (a.get("was_cancelled") or a.get("skipped"))]
    if not annotations:
        message = f"task {place.id} was skipped or not yet annotated, so its image is not used"
        advice = "Annotate the task. For an image with no objects, submit an empty annotation."
        parsed.lose(Finding("annotation-missing", message, help=advice))
        return []
    *others, chosen = sorted(
        annotations, key=lambda a: (bool(a.get("ground_truth")), str(a.get("updated_at", "")))
    )
    if others:
        which = "ground truth" if chosen.get("ground_truth") else "latest"
        message = f"task {place.id} has {len(annotations)} annotations; only the {which} is read"
        advice = "To choose another, mark it as ground truth."
        parsed.findings.append((None, Finding("annotation-unread", message, help=advice)))
    return items_of(chosen.get("result") or [], '"result"')


def _is_region(value: Any) -> bool:
    """Return whether a result's value is drawn on an image, and not about the whole image."""
    return isinstance(value, dict) and any(key in value for key in _GEOMETRY)


def _full_tasks(entries: list[Any]) -> list[Any]:
    """Rebuild the tasks of JSON-MIN, which has one entry per annotation. Keep other entries."""
    tasks, known = [], dict[str, Any]()
    for entry in entries:
        if not isinstance(entry, dict) or "data" in entry:
            tasks.append(entry)
            continue
        task: dict[str, Any] = {"id": entry.get("id"), "data": entry, "annotations": []}
        key = repr((entry.get("id", len(tasks)), _addresses(entry)))
        if known.setdefault(key, task) is task:
            tasks.append(task)
        if (results := list(_minimal_results(entry))) or entry.get("annotation_id"):
            annotation = {"result": results, "updated_at": entry.get("updated_at", "")}
            known[key]["annotations"].insert(0, annotation)  # the export has the latest first
    return tasks


def _minimal_results(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the results their ids back: each tool lists a region again, with the same geometry."""
    seen = Counter[tuple[str, str]]()
    first_tool: dict[str, str] = {}
    for tool, values in entry.items():
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                geometry = repr([value.get(key) for key in _MEASURES])
                # Two tools that both draw and label, such as <RectangleLabels>, share no region.
                kind = next((k for k in value if k.endswith("labels") and k != "labels"), tool)
                seen[geometry, kind] += 1
                region = f"{seen[geometry, kind]} {geometry}"
                to_name = first_tool.setdefault(region, tool)
                yield value | {"id": region, "to_name": to_name, "value": value}


def _target_of(result: Any) -> str | None:
    """Return the name of the <Image> tag that a region is on, or None for another result."""
    is_drawn = isinstance(result, dict) and _is_region(result.get("value"))
    return str(result.get("to_name", "")) if is_drawn else None


def _by_image(data: dict[str, Any], results: list[Any], targets: set[str]) -> dict[str, _Results]:
    """Return the results for each image address. Raises `InvalidRecordError`.

    `targets` are the tags that the whole project draws on. An export does not say which key of the
    data a tag shows, so with several images their names must match.
    """
    addresses = _addresses(data)
    if not addresses:
        raise InvalidRecordError("missing-file_name", "a task names no image")
    keys = {target: _key_for(target, list(addresses), len(targets)) for target in targets}
    shown = [key for key in addresses if key in keys.values()] or [next(iter(addresses))]
    grouped: dict[str, _Results] = {address: [] for key in shown for address in addresses[key]}
    for position, result in enumerate(results):
        fields = result if isinstance(result, dict) else {}
        of_key = addresses.get(keys.get(str(fields.get("to_name", ""))) or "", [])
        item = fields.get("item_index", 0 if len(of_key) == 1 else None)
        if type(item) is int and 0 <= item < len(of_key):
            grouped[of_key[item]].append((position, result))
        elif _target_of(result) is None:
            grouped[addresses[shown[0]][0]].append((position, result))
        else:
            message = (
                f"a task has several images ({', '.join(addresses)}), and does not say which one "
                "a region is on. Export it as JSON, with each <Image> named after its data key"
            )
            raise InvalidRecordError("several-images", message)
    return grouped


def _key_for(target: str, keys: list[str], target_count: int) -> str | None:
    if named := [key for key in keys if column_key(key) == column_key(target)]:
        return named[0]
    return keys[0] if len(keys) == 1 or (target_count == 1 and keys[0] == _USUAL_KEY) else None


def _addresses(data: dict[str, Any]) -> dict[str, list[str]]:
    """Return the images under each key, the usual key first. The project chooses the keys."""
    found = {}
    for key in sorted(data, key=lambda key: key != _USUAL_KEY):
        items = data[key] if isinstance(data[key], list) else [data[key]]
        if items and all(_is_address(item, key) for item in items):
            found[key] = items
    return found


def _is_address(value: Any, key: str) -> bool:
    if not (value and isinstance(value, str)):
        return False
    return key == _USUAL_KEY or any(p.lower().endswith(IMAGE_SUFFIXES) for p in value.split("?"))


def _add_regions(parsed: ParsedImage, results: _Results, task: int) -> None:
    """Add each region once. Its class and its other fields may be separate results with its id."""
    regions: dict[str, tuple[Place, dict[str, Any]]] = {}
    for position, result in results:
        with parsed.reading(place := Place(position, id=task)):
            value = fields_of(fields_of(result, "a result").get("value", {}), "a result's value")
            _, region = regions.setdefault(str(result.get("id") or position), (place, {}))
            if "labels" in region and isinstance(value.get("labels"), list):  # a second <Labels>
                region[f"{position} labels"] = value["labels"]
            region |= value | region
    for place, region in regions.values():
        if _is_region(region):
            with parsed.reading(place):
                _add_region(parsed, region, place)


def _add_region(parsed: ParsedImage, region: dict[str, Any], place: Place) -> None:
    if "keypointlabels" in region or not (shape := _read_shape(region, parsed.size_hw)):
        parsed.skip("keypoint" if "x" in region else "vector or bitmask", place)
        return
    lists = [names for key, names in region.items() if key.endswith("labels")]
    # A project with a plain <Rectangle> has no labels, or asks for the class with <Choices>.
    if not lists and region.get("choices"):
        lists = [region["choices"]]
        message = "a region has no label, so its class is taken from its choices"
        advice = "If the choices are no classes, give each region a label."
        parsed.findings.append(
            (place, Finding("annotation-unread", message, "warning", help=advice))
        )
    names = [name for names in lists if isinstance(names, list) for name in names]
    parsed.add(names[0] if names else None if lists else UNNAMED_CLASS, shape, place)
    if len(names) > 1:
        message = f"a region has {len(names)} labels, and only the first is read: {names[0]!r}"
        note = Finding("annotation-unread", message, help="Give each region one label.")
        parsed.findings.append((place, note))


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


def decode_brush(rle: Any, height: int, width: int) -> Integers:
    """Return the pixels, counted row by row, at which the mask starts and ends in turn.

    Raises `InvalidRecordError`.
    """
    try:
        values, ends = _unpack(_Bits(rle), height * width * _CHANNELS)
    except (TypeError, ValueError) as error:
        message = f"a brush's rle is not a mask of {width} x {height}"
        raise InvalidRecordError("invalid-mask", message) from error
    # Alpha is a pixel's last value, so the run that ends a pixel gives its alpha.
    ends = np.minimum(ends // _CHANNELS, height * width)
    ends_a_pixel = np.diff(ends, prepend=0) > 0
    alpha, bounds = values[ends_a_pixel], np.r_[0, ends[ends_a_pixel]]
    is_painted = alpha > alpha.max() // 2  # the browser smooths a stroke's edges
    return np.asarray(bounds[np.diff(is_painted, prepend=False, append=False)])


class _Bits:
    def __init__(self, data: list[int]) -> None:
        self._digits, self._offset = "".join(f"{byte:08b}" for byte in bytes(iter(data))), 0

    def take(self, count: int) -> int:
        self._offset += count
        return int(self._digits[self._offset - count : self._offset], 2)


def _unpack(bits: _Bits, count: int) -> tuple[Integers, Integers]:
    """Return each run's value and end. A block is one value to repeat, or several values."""
    if bits.take(32) != count:
        raise ValueError("it has another size")
    value_bits, length_bits = bits.take(5) + 1, [bits.take(4) + 1 for _ in range(4)]
    values, ends = list[int](), [0]
    while ends[-1] < count:
        repeats, length = bits.take(1), bits.take(length_bits[bits.take(2)]) + 1
        for step in [length] if repeats else [1] * length:
            values.append(bits.take(value_bits))
            ends.append(ends[-1] + step)
    return np.array(values), np.array(ends[1:])


READER = Reader("Label Studio JSON", Rank.ORIGINAL, find_annotations, read_label_studio, (".json",))
