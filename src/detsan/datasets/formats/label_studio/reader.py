"""Finds each task's images, and chooses one of its annotations."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, unquote

from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, as_posix, folded, name_of
from detsan.datasets.formats.drawn import Place, Sheet, build_dataset, parse_files
from detsan.datasets.formats.drawn.sheets import fields_of, items_of
from detsan.datasets.formats.label_studio.regions import add_regions
from detsan.datasets.formats.label_studio.tasks import Results, by_image, full_tasks, target_of
from detsan.datasets.pixels import UnreadableImageError, read_pixels
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.sniffing import find_by_head
from detsan.datasets.table import Dataset, Traits
from detsan.findings import Finding

_TRAITS = Traits(record="task {id}, result[{position}]")
_KEY = re.compile(
    r'"(completed_by|from_name|file_upload|annotation_id|(rectangle|polygon|brush)labels)"\s*:'
    r'|"format"\s*:\s*"rle"'  # in JSON-MIN, a long brush comes before the other keys
)
_UPLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}(-|__)")


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".json",), _KEY.search)


def read_label_studio(source: Source) -> Dataset:
    builder, images = Builder(source.listing.root, source.every_version), _Images(source.listing)

    def parse(file: str) -> list[Sheet]:
        content = builder.read_json(file)
        tasks = full_tasks(content if isinstance(content, list) else [content])
        chosen = [_Task(entry, position) for position, entry in enumerate(tasks)]
        targets = {t for task in chosen for t in map(target_of, task.results) if t is not None}
        return [sheet for task in chosen for sheet in task.sheets(targets, images)]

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


class _Task:
    """A task's data, and the results of the annotation that is read."""

    def __init__(self, entry: Any, position: int) -> None:
        written = entry.get("id") if isinstance(entry, dict) else None
        number = written if isinstance(written, int) and abs(written) < 2**62 else position
        self._place = Place(0, id=number)
        self._whole = Sheet("")  # for the findings about all of its images
        self._data: dict[str, Any] | None = None
        self.results: list[Any] = []
        with self._whole.reading(self._place):
            self._data = fields_of(fields_of(entry, "a task")["data"], "a task's data")
            self.results = _choose_results(self._whole, entry, self._place)

    def sheets(self, targets: set[str], images: _Images) -> list[Sheet]:
        if self._data is not None:
            with self._whole.reading(self._place):
                grouped = by_image(self._data, self.results, targets)
                return [self._sheet(images, *item) for item in grouped.items()]
        return [self._whole]

    def _sheet(self, images: _Images, address: str, results: Results) -> Sheet:
        sheet = Sheet(images.path_of(address), lost_objects=self._whole.lost_objects)
        sheet.findings += self._whole.findings
        sized = [r for _, r in results if isinstance(r, dict) and r.get("original_width")]
        if sized:
            sheet.declare_size(sized[0].get("original_height"), sized[0]["original_width"])
        elif results:
            sheet.declare_size(*images.size_of(sheet.image))
        add_regions(sheet, results, self._place.id)
        return sheet


def _choose_results(sheet: Sheet, task: dict[str, Any], place: Place) -> list[Any]:
    """Return the results of the annotation marked as ground truth, or else of the latest."""
    written = task.get("annotations") or task.get("completions") or []
    annotations = [fields_of(a, "an annotation") for a in items_of(written, '"annotations"')]
    annotations = [a for a in annotations if not (a.get("was_cancelled") or a.get("skipped"))]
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
