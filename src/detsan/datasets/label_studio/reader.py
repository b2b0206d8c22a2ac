"""Finds each task's image, and chooses one of its annotations."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, unquote

from detsan.datasets.builder import Builder
from detsan.datasets.drawn import Place, Sheet, build_dataset, parse_files
from detsan.datasets.drawn.sheets import fields_of, items_of
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, folded, name_of
from detsan.datasets.label_studio.regions import add_regions
from detsan.datasets.pixels import UnreadableImageError, read_pixels
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.sniffing import find_by_head
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.findings import Finding

_TRAITS = Traits(record="task {id}, result[{position}]")
_KEY = re.compile(
    r'"(completed_by|from_name|file_upload|annotation_id|(rectangle|polygon|brush)labels)"\s*:'
)
_UPLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}(-|__)")


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".json",), _KEY.search)


def read_label_studio(source: Source) -> Dataset:
    builder, images = Builder(source.listing.root), _Images(source.listing)

    def parse(file: str) -> list[Sheet]:
        content = builder.read_json(file)
        tasks = content if isinstance(content, list) else [content]
        return [_read_task(task, position, images) for position, task in enumerate(tasks)]

    sheets = parse_files(builder, "label-studio", source.files, parse)
    return build_dataset(builder, source.listing, "label-studio", _TRAITS, sheets)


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


def _read_task(entry: Any, position: int, images: _Images) -> Sheet:
    sheet = Sheet("")
    written = entry.get("id") if isinstance(entry, dict) else None
    number = written if isinstance(written, int) and abs(written) < 2**62 else position
    with sheet.reading(Place(0, id=number)):
        task = fields_of(entry, "a task")
        if "data" not in task:
            task = _from_minimal(task)
        sheet.image = images.path_of(_address(fields_of(task["data"], "a task's data")))
        results = _choose_results(sheet, task, Place(0, id=number))
        sized = [r for r in results if isinstance(r, dict) and r.get("original_width")]
        if sized:
            sheet.declare_size(sized[0].get("original_height"), sized[0]["original_width"])
        elif results:
            sheet.declare_size(*images.size_of(sheet.image))
        add_regions(sheet, results, number)
    return sheet


def _from_minimal(task: dict[str, Any]) -> dict[str, Any]:
    """Rebuild a task from JSON-MIN, where the data and each tool's values are side by side."""
    values = (v for items in task.values() if isinstance(items, list) for v in items)
    results = [value | {"value": value} for value in values if isinstance(value, dict)]
    is_annotated = results or task.get("annotation_id")
    return {"data": task, "annotations": [{"result": results}] if is_annotated else []}


def _address(data: dict[str, Any]) -> str:
    """Return the image's address. The project chooses its key."""
    texts = [value for value in data.values() if isinstance(value, str)]
    images = [v for v in texts if any(p.lower().endswith(IMAGE_SUFFIXES) for p in v.split("?"))]
    address = data.get("image") or next(iter(images), None)
    if not isinstance(address, str):
        raise InvalidRecordError("missing-file_name", "a task names no image")
    return address


def _choose_results(sheet: Sheet, task: dict[str, Any], place: Place) -> list[Any]:
    """Return the results of the annotation marked as ground truth, or else of the latest."""
    written = task.get("annotations") or task.get("completions") or []
    annotations = [fields_of(a, "an annotation") for a in items_of(written, '"annotations"')]
    annotations = [a for a in annotations if not a.get("was_cancelled")]
    if not annotations:
        message = f"task {place.id} was skipped or not yet annotated, so its image is not used"
        advice = "Annotate the task. For an image with no objects, submit an empty annotation."
        sheet.lose(Finding("annotation-missing", message, help=advice))
        return []
    *others, chosen = sorted(
        annotations, key=lambda a: (bool(a.get("ground_truth")), str(a.get("updated_at", "")))
    )
    if others:
        which = "ground truth" if chosen.get("ground_truth") else "latest"
        message = f"task {place.id} has {len(annotations)} annotations; only the {which} is read"
        advice = "To choose another, mark it as ground truth."
        sheet.findings.append((None, Finding("annotation-unread", message, help=advice)))
    return items_of(chosen.get("result") or [], '"result"')


READER = Reader("Label Studio JSON", Rank.ORIGINAL, find_annotations, read_label_studio, (".json",))
