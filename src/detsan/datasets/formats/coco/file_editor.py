"""Edits the records of one COCO file, without changing any other byte.

The standard decoder does the parsing: it accepts Python's NaN, and reports where a value ends.
"""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from detsan.datasets.folders import Listing, as_posix, folder_of
from detsan.datasets.formats.coco.records import spellings
from detsan.datasets.formats.editing.edits import Edit, Fix, Splice, leads_to, path_fix, relative_to
from detsan.datasets.formats.editing.working_copy import WorkingCopy
from detsan.datasets.formats.reading.pairing import locate
from detsan.datasets.table import NO_ID, Dataset, name_annotation
from detsan.findings import Location

Key = int | str | None

_decode = json.JSONDecoder(strict=False).raw_decode
_BETWEEN = re.compile(r"[\s,:]*")


@dataclass(frozen=True, slots=True)
class Item:
    """One item of a list. Only its ids are kept, as a file may hold a million polygons."""

    position: int
    start: int
    end: int
    id: Any = None
    image_id: Any = None


@dataclass(frozen=True, slots=True)
class _Member:
    start: int  # of its key
    value_start: int
    end: int


class JsonText:
    """A JSON object and the items of its lists. The text must be valid JSON."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self._text = file, text
        self._lists: dict[str, list[Item]] = {}
        self._keys: set[str] = set()
        offset = self._next(text.find("{") + 1)
        while text[offset : offset + 1] == '"':
            key, offset = _decode(text, offset)
            self._keys.add(key)
            offset = self._next(offset)
            end = self._read_list(key, offset) if text[offset] == "[" else _decode(text, offset)[1]
            offset = self._next(end)

    def items(self, key: str) -> list[Item]:
        return self._lists.get(key, [])

    def fields(self, item: Item) -> dict[str, Any]:
        value = _decode(self._text, item.start)[0]
        return value if isinstance(value, dict) else {}

    def add_section(self, key: str, value: Any) -> list[Edit]:
        """Put a key first in the top object, unless it already has that key."""
        start, written = self._text.find("{") + 1, json.dumps({key: value})[1:-1]
        return [] if key in self._keys else [Splice(self.file, start, start, f"{written},")]

    def delete(self, item: Item) -> Splice:
        return Splice(self.file, item.start, item.end, item=True)

    def update(self, item: Item, values: Mapping[str, Any]) -> list[Edit]:
        """Set fields of a record, keeping its spacing. New fields go last."""
        members = dict(self._members(item))
        if not members:
            return []
        first, last = next(iter(members.values())), max(members.values(), key=lambda m: m.end)
        spaced = self._text[first.value_start - 1].isspace()
        separators = (", ", ": ") if spaced else (",", ":")
        indent = self._text[item.start + 1 : first.start] or " " * spaced
        edits: list[Edit] = []
        added = ""
        for key, value in values.items():
            written = json.dumps(value, separators=separators, ensure_ascii=self._text.isascii())
            if not (member := members.get(key)):
                added += f',{indent}"{key}"{separators[1]}{written}'
            elif _decode(self._text, member.value_start)[0] != value:
                head = self._text[member.start : member.value_start]
                edits.append(Splice(self.file, member.start, member.end, head + written))
        return [*edits, Splice(self.file, last.end, last.end, added)] if added else edits

    def _next(self, offset: int) -> int:
        between = _BETWEEN.match(self._text, offset)
        assert between is not None
        return between.end()

    def _read_list(self, key: str, start: int) -> int:
        items = self._lists[key] = []
        offset = self._next(start + 1)
        while self._text[offset] != "]":
            value, end = _decode(self._text, offset)
            ids = (value.get("id"), value.get("image_id")) if isinstance(value, dict) else ()
            items.append(Item(len(items), offset, end, *ids))
            offset = self._next(end)
        return offset + 1

    def _members(self, item: Item) -> Iterator[tuple[str, _Member]]:
        offset = self._next(item.start + 1)
        while self._text[item.start] == "{" and self._text[offset] == '"':
            key, after_key = _decode(self._text, offset)
            value_start = self._next(after_key)
            end = _decode(self._text, value_start)[1]
            yield key, _Member(offset, value_start, end)
            offset = self._next(end)


class CocoFile(JsonText):
    """One COCO file, with its records matched to the dataset's images."""

    def __init__(self, file: str, copy: WorkingCopy, dataset: Dataset) -> None:
        super().__init__(file, copy.text(file))
        self._copy, self._dataset = copy, dataset

    def entries_of(self, image_file: str) -> list[Item]:
        return self._entries.get(image_file, [])

    def annotations_of(self, image_file: str) -> list[Item]:
        """Return an image's annotations, including the unreadable ones."""
        keys = dict.fromkeys(key_of(entry.id) for entry in self.entries_of(image_file))
        return [annotation for key in keys for annotation in self._annotations.get(key, [])]

    def shares_id(self, image_file: str) -> bool:
        """Return whether another image has the same id, which makes its objects ambiguous."""
        ids = Counter(key_of(entry.id) for entry in self.entries_of(image_file))
        return any(self._image_ids[key] > times for key, times in ids.items())

    def fix_paths(self) -> Iterator[Fix]:
        """Fix each file_name. Loaders add one folder to all of them, so they must share a base."""
        present = [
            (entry, written, file)
            for file, entries in self._entries.items()
            for entry in entries
            if file in self._copy.files and (written := self.fields(entry).get("file_name"))
        ]
        bases = Counter(
            f"/{file}".removesuffix(tail).lstrip("/")
            for _, written, file in present
            if f"/{file}".endswith(tail := f"/{as_posix(written)}")
        )
        common = posixpath.commonpath([folder_of(file) for _, _, file in present] or [""])
        base = max(bases, key=bases.__getitem__, default=common)
        for entry, written, file in present:
            if not leads_to(written, file, (*bases, base, folder_of(self.file))):
                place = Location(self.file, record=f"image {entry.id}")
                for splice in self.update(entry, {"file_name": relative_to(file, base)}):
                    assert isinstance(splice, Splice)
                    yield path_fix(place, written, splice)

    @cached_property
    def _entries(self) -> dict[str, list[Item]]:
        paths = [(entry, self._path_of(entry)) for entry in self.items("images")]
        named = [(entry, path) for entry, path in paths if path]
        listing = Listing(self._copy.root, list(self._dataset.images.file))
        files = locate(listing, [path for _, path in named], self.file)
        entries = defaultdict(list)
        for (entry, _), file in zip(named, files, strict=True):
            entries[file].append(entry)
        return entries

    @cached_property
    def _annotations(self) -> dict[Key, list[Item]]:
        annotations = defaultdict(list)
        for annotation in self.items("annotations"):
            if annotation.image_id is not None:
                annotations[key_of(annotation.image_id)].append(annotation)
        return annotations

    @cached_property
    def _image_ids(self) -> Counter[Key]:
        return Counter(key_of(entry.id) for entry in self.items("images"))

    def _path_of(self, entry: Item) -> str:
        fields = self.fields(entry)
        written = fields.get("file_name") or fields.get("coco_url")
        return as_posix(written) if isinstance(written, str) else ""


def key_of(written: Any) -> Key:
    """Return one spelling of an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(written, str):
        return spellings(written)[-1]
    is_whole = isinstance(written, int) or (isinstance(written, float) and written.is_integer())
    return int(written) if is_whole else None


def location_of(document: JsonText, annotation: Item) -> Location:
    number = annotation.id if isinstance(annotation.id, int) else NO_ID
    return Location(document.file, record=name_annotation(number, annotation.position))


def renumber_annotations(document: JsonText, rule: str) -> Iterator[Fix]:
    """Fix the ids that break `rule`. New ids start above the highest, so others stay valid."""
    annotations = document.items("annotations")
    used = {a.id for a in annotations if isinstance(a.id, int)}
    numeric = (key for a in annotations if isinstance(key := key_of(a.id), int))
    fresh, seen = count(max([0, *numeric]) + 1), set()
    for annotation in annotations:
        old, key = annotation.id, key_of(annotation.id)
        if old is None:
            broken, reason = "annotation-missing", "it has no id"
        elif isinstance(old, str):
            broken, reason = "id-unsafe", f"its id is the string {old!r}"
        elif key in seen:
            broken, reason = "id-duplicate", f"an earlier annotation has the id {old}"
        else:
            seen.add(key)
            if key != 0:
                continue
            broken, reason = "id-unsafe", "evaluation never counts a match with id 0"
        if broken == rule:
            new = key if isinstance(key, int) and key > 0 and key not in used else next(fresh)
            used.add(new)
            place = location_of(document, annotation)
            edits = document.update(annotation, {"id": new})
            yield Fix(rule, "renumber an annotation", f"{reason}; it is now {new}", place, edits)


def convert_string_ids(document: JsonText, section: str, reference: str) -> Iterator[Fix]:
    """Convert image or category ids to integers, along with the references to them."""
    users = defaultdict(list)
    for annotation in document.items("annotations"):
        written = document.fields(annotation).get(reference)
        users[key_of(written)].append((annotation, written))
    entries = document.items(section)
    keys = [key_of(entry.id) for entry in entries]
    fresh = count(max((key for key in keys if isinstance(key, int)), default=0) + 1)
    times = Counter(keys)
    for entry, key in zip(entries, keys, strict=True):
        spellings = [entry.id, *(written for _, written in users[key])]
        if key is None or times[key] > 1 or not any(isinstance(id, str) for id in spellings):
            continue
        # Predictions or other files may still use the old id.
        number, safe = (key, True) if isinstance(key, int) else (next(fresh), False)
        edits: list[Edit] = document.update(entry, {"id": number})
        for annotation, _ in users[key]:
            edits += document.update(annotation, {reference: number})
        place = Location(document.file, record=f"{section}[{entry.position}]")
        reason = f"the {reference} {key} is written as a string; it is now {number}"
        yield Fix("id-unsafe", "convert an id to an integer", reason, place, edits, safe=safe)


def drop_dangling(document: JsonText) -> Iterator[Fix]:
    images = {key_of(image.id) for image in document.items("images")}
    annotations = document.items("annotations")
    dangling = [
        a for a in annotations if a.image_id is not None and key_of(a.image_id) not in images
    ]
    # If all are dangling, the ids are wrong, and dropping them would leave only background images.
    if len(dangling) < len(annotations):
        for annotation in dangling:
            reason = f"no image has the id {annotation.image_id!r}"
            place = location_of(document, annotation)
            yield Fix("id-dangling", "drop an object", reason, place, [document.delete(annotation)])
