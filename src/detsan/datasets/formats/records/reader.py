"""Reads Hugging Face's metadata.jsonl, CreateML, Kaggle's tables, and other files like them."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import find_by_head, locate, pair, split_of_source
from detsan.datasets.formats.reading.parsed_images import (
    UNNAMED_CLASS,
    ParsedImage,
    Place,
    build_dataset,
)
from detsan.datasets.formats.reading.reviews import is_named_as_results, is_review
from detsan.datasets.formats.reading.shapes import Shape, Size
from detsan.datasets.formats.reading.split_lists import report_unknown_split
from detsan.datasets.formats.reading.spreadsheets import class_id, is_ticked
from detsan.datasets.formats.records import documents, fields, unread
from detsan.datasets.formats.records.classes import name_numbers
from detsan.datasets.formats.records.conventions import choose_format
from detsan.datasets.formats.records.objects import (
    Box,
    Fields,
    Style,
    box_of,
    class_of,
    is_prediction,
    outline_kind,
)
from detsan.datasets.images.files import UnreadableImageError
from detsan.datasets.pixels import DEFAULT_CONVERSION
from detsan.datasets.splits import split_named, without_split_words
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.detection.boxes import BoxConvention, BoxFormat, are_relative, from_xyxy, to_xyxy
from detsan.detection.targets import Objects

_RECORD = "{image}, object {position}"
_RECORDS_TO_SNIFF = 500
_IMAGES_TO_MEASURE = 200
_NO_RECORDS = (
    'has no records that name an image and hold its boxes, as in "file_name" and "objects"'
)
_BOX_WORD = re.compile(
    r"box|bound|coord|rect|object|annot|min|left|top|width|\b[wx]\d?\b", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class _Object:
    box: Box
    name: Any  # of its class, or its number; None if it has neither
    place: Place
    crowd: bool
    difficult: bool


@dataclass
class _Image:
    file: str  # of its record
    parsed: ParsedImage  # still without objects, since the format of their boxes is not yet known
    objects: list[_Object] = field(default_factory=list)
    written: list[Fields] = field(default_factory=list)  # all its objects, readable or not


def find_annotations(listing: Listing) -> list[str]:
    found = []
    for suffix in documents.SUFFIXES:
        found += find_by_head(listing, (suffix,), partial(_holds_labels, suffix))
    found = [file for file in found if not is_named_as_results(file)]
    # The broken file of one split can be recognized only by the name of another split's.
    patterns, known = set(map(without_split_words, found)), set(found)
    return found + [
        file
        for file in (listing.with_suffix(*documents.SUFFIXES) if found else ())
        if file not in known
        and without_split_words(file) in patterns
        and _is_broken_split(listing.root, file)
    ]


def _first_records(suffix: str, head: str) -> list[Fields]:
    with suppress(text.UnreadableFileError):
        entries = documents.read_entries(Path(f"head{suffix}"), head, is_head=True)
        return _valid(islice(entries, _RECORDS_TO_SNIFF))
    return []


def _valid(entries: Iterable[documents.Entry]) -> list[Fields]:
    return [entry.record for entry in entries if isinstance(entry.record, dict)]


def _holds_labels(suffix: str, head: str) -> bool:
    if not _BOX_WORD.search(head) or is_review(head):
        return False
    records = [record for record in _first_records(suffix, head) if fields.image_of(record)]
    key = _boxes_key(records)
    return key is not None and not any(_is_result(record, key) for record in records)


def _is_broken_split(root: Path, file: str) -> bool:
    """Return whether a file should have labels. A test split often lists only its images."""
    records = _first_records(Path(file).suffix, head := text.read_head(root / file))
    is_labeled = split_of_source(file) in ("train", "val") or ("{" in head and not records)
    return is_labeled and _boxes_key(records) is None


def _boxes_key(records: list[Fields]) -> str | None:
    """Return the field that holds the boxes. Beside no objects, a crop or a tile may seem to."""
    for find in (fields.boxes_key, fields.empty_boxes_key):
        found = (key for key in map(find, records) if key is not None)
        if keys := list(islice(found, _RECORDS_TO_SNIFF)):
            return next((key for key in fields.LIST_KEYS if key in keys), keys[0])
    return None


def _is_result(record: Fields, key: str) -> bool:
    """Return whether a record holds predictions, or is a COCO annotation, which names no file."""
    if {"imageid", "categoryid"} <= record.keys() and isinstance(record["imageid"], int):
        return not fields.is_image_name(fields.image_of(record))
    with suppress(InvalidRecordError):
        return any(map(is_prediction, fields.objects_of(record, key)))
    return False


def read_records(request: ReadRequest) -> Dataset:
    listing, builder = request.listing, Builder(request.listing.root, request.every_version)
    files = builder.parse_files("records", request.files, lambda file: _read_file(builder, file))
    images = [image for of_file in files.values() for image in of_file]
    file_per_image = _pair_with_images(listing, files)
    objects = [entry for image in images for entry in image.objects]
    boxes = np.reshape([entry.box.numbers for entry in objects], (-1, 4))
    relative = 2 * are_relative(boxes).sum().item() > len(boxes)
    styles = Counter(entry.box.style for entry in objects)
    formats = {style: _format_of(builder, listing, images, style, relative) for style in styles}
    classes = _numbered_classes(builder, listing, objects)
    is_unnamed = all(entry.name is None for entry in objects)
    for image in images:
        _add_objects(image, formats, classes, UNNAMED_CLASS if is_unnamed else None)
    dataset = build_dataset(
        builder,
        listing,
        "records",
        Traits(class_ids=bool(classes), file_per_image=file_per_image, record=_RECORD),
        {file: [image.parsed for image in of_file] for file, of_file in files.items()},
        classes,
    )
    # Findings then show the numbers that are in the files.
    written = formats[styles.most_common(1)[0][0]] if styles else "xyxy"
    table = replace(dataset.objects, boxes=from_xyxy(dataset.objects.boxes, written).round(10))
    return replace(dataset, objects=table, convention=BoxConvention(written, relative))


def _read_file(builder: Builder, file: str) -> list[_Image]:
    path, content = builder.root / file, builder.read_text(file)
    entries = list(documents.read_entries(path, content))
    if (key := _boxes_key(records := _valid(entries))) is None:
        raise text.UnreadableFileError(path, _NO_RECORDS if content.strip() else "is empty")
    if any(_is_result(record, key) for record in records[:_RECORDS_TO_SNIFF]):
        raise text.UnreadableFileError(path, "holds a model's predictions, not labels")
    fields.split_class_cells(records, key)
    images = _images_of(builder, file, entries, key)
    objects, sample = [image.written for image in images], records[:_RECORDS_TO_SNIFF]
    unread.report_objects(builder, file, [entry for of_image in objects for entry in of_image])
    unread.report_other_boxes(builder, file, sample, key)
    unread.report_class_fields(builder, file, sample, key, objects)
    splits = dict.fromkeys(map(fields.split_of, records))
    if any(split_named([name]) for name in splits):  # or else the field means something else
        for name in splits:
            report_unknown_split(builder, file, name)
    return images


def _images_of(
    builder: Builder, file: str, entries: list[documents.Entry], key: str
) -> list[_Image]:
    images: dict[object, _Image] = {}
    for number, (line, record) in enumerate(entries):
        if not isinstance(record, dict) or not (name := as_posix(fields.image_of(record))):
            nameless = InvalidRecordError("missing-file_name", "a record names no image")
            error = nameless if isinstance(record, dict) else record
            place = {"line": line} if line else {"record": f"record {number}"}
            builder.report_syntax(error.cause, error.message, file, **place)
            continue
        split = split_named([fields.split_of(record)]) or ""
        identity = (name, split) if fields.is_one_box(record, key) else number
        image = images.setdefault(identity, _Image(file, ParsedImage(name, subset=split)))
        image.parsed.declare_size(*fields.size_of(record, key))
        with image.parsed.reading(Place(0, line) if line else None):
            for entry in fields.objects_of(record, key):
                _read_object(image, entry, line)
                image.written.append(entry)
    return list(images.values())


def _read_object(image: _Image, entry: Fields, line: int) -> None:
    place = Place(len(image.objects) + len(image.parsed.findings), line)
    if kind := outline_kind(entry):
        image.parsed.skip(kind, place)
        return
    with image.parsed.reading(place):
        crowd, difficult = is_ticked(entry.get("iscrowd")), is_ticked(entry.get("difficult"))
        name = class_of(entry)
        image.objects.append(_Object(box_of(entry), name, place, crowd, difficult))


def _pair_with_images(listing: Listing, files: dict[str, list[_Image]]) -> bool:
    """If each image has a file of its own, as labelImg saves CreateML, find those images."""
    named = sum(map(listing.is_named_after_image, files))
    if 2 * named <= len(files) or any(len(of_file) > 1 for of_file in files.values()):
        return False
    image_of = {file: image for image, file in pair(files, listing.images).items()}
    for file, of_file in files.items():
        for image in of_file:
            parsed = image.parsed
            parsed.image = image_of.get(file) or _image_file(listing, image)
    return True


def _image_file(listing: Listing, image: _Image) -> str:
    return locate(listing, [listing.with_image_suffix(image.parsed.image)], image.file)[0]


def _format_of(
    builder: Builder, listing: Listing, images: list[_Image], style: Style, relative: bool
) -> BoxFormat:
    """Return the format of the boxes of one style, and report it if it is inferred."""
    images = [image for image in images if any(o.box.style == style for o in image.objects)]
    images = images[:: -(-len(images) // _IMAGES_TO_MEASURE)]
    boxes = [[o.box.numbers for o in image.objects if o.box.style == style] for image in images]
    sample = Objects(
        np.concatenate(boxes),
        np.repeat(np.arange(len(boxes)), list(map(len, boxes))),
        np.array([_size_of(listing, image) for image in images], float),
        BoxConvention(relative=relative),
    )
    choice = choose_format(style, sample)
    if choice.finding:
        builder.add_finding(choice.finding, images[0].file)
    return choice.format


def _size_of(listing: Listing, image: _Image) -> Size:
    """Return the declared size, or else that in the image's header. It is NaN if unknown."""
    if not min(image.parsed.size_hw) > 0:
        with suppress(UnreadableImageError):
            return DEFAULT_CONVERSION.header(listing.root / _image_file(listing, image)).size_hw()
        return np.nan, np.nan
    return image.parsed.size_hw


def _numbered_classes(builder: Builder, listing: Listing, objects: list[_Object]) -> dict[int, str]:
    """Return the names by number, or nothing if the records give names."""
    written = {str(entry.name) for entry in objects if entry.name is not None}
    numbers = {class_id(name) for name in written if not re.fullmatch(r"-\d+", name)}
    used = {number for number in numbers if number is not None}
    return name_numbers(builder, listing, used) if used and None not in numbers else {}


def _add_objects(
    image: _Image, formats: dict[Style, BoxFormat], classes: dict[int, str], default: str | None
) -> None:
    for entry in image.objects:
        name = default if entry.name is None else entry.name
        with image.parsed.reading(entry.place):
            if classes and name is not None:
                if (number := class_id(str(name))) is None:
                    raise InvalidRecordError("invalid-class", f"the class {name} is negative")
                name = classes[number]
            corners = to_xyxy(np.array(entry.box.numbers), formats[entry.box.style])
            shape = Shape(tuple(corners.tolist()))
            image.parsed.add(name, shape, entry.place, None, entry.difficult, entry.crowd)


READER = Reader(
    "records with boxes", Rank.GENERIC, find_annotations, read_records, documents.SUFFIXES
)
