"""Adds the images and the annotations of one COCO file to a dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from detsan.datasets.folders import Listing, as_posix
from detsan.datasets.formats.coco.document import CocoDocument
from detsan.datasets.formats.coco.records import Broken, CocoCategory, CocoImage, Id, Ids, spellings
from detsan.datasets.formats.reading.builder import Builder, Columns
from detsan.datasets.formats.reading.pairing import (
    locate,
    split_of,
    split_of_source,
)
from detsan.datasets.table import NO_ID, Field, Texts, name_annotation
from detsan.detection.arrays import Integers
from detsan.findings import counted

_NO_IMAGE = -1
_NO_FILE_NAME = Broken("missing-file_name", "an image has no file_name")


class FileReader:
    """Reads one file. Call `add_images` first, then `add_annotations`."""

    def __init__(self, builder: Builder, file: str, document: CocoDocument) -> None:
        self._builder, self._file, self._document = builder, file, document
        self._source, self._split = builder.add_source(file), split_of_source(file)
        self._image_of: dict[Id, int] = {}
        self._lost_images: set[Id] = set()  # already reported, so skip their annotations
        self._repeated: dict[int, CocoImage] = {}  # by row: the images that an earlier file lists
        builder.check_encoding(file, document.encoding)

    def add_images(self, listing: Listing) -> set[int]:
        """Add the file's images, and return their rows."""
        builder, entries = self._builder, self._named_images()
        written = [entry.file_name or entry.coco_url or "" for entry in entries]
        files = locate(listing, list(map(as_posix, written)), self._file)
        builder.check_paths(self._file, written, files)
        for entry, image_file in zip(entries, files, strict=True):
            image = builder.add_image(image_file)
            if builder.images[image].source in (-1, self._source):
                builder.add_image(image_file, self._split_of(image))
                self._describe(image, entry)
            else:
                self._repeated[image] = entry
            if (first := self._image_of.setdefault(entry.id, image)) != image:
                message = f"{builder.images[first].file} has the same id, so objects are ambiguous"
                record = f"image {entry.id}"
                builder.report("id-duplicate", message, self._file, record=record, image=image)
                builder.images[first].damaged = builder.images[image].damaged = True
        return set(self._image_of.values())

    def add_annotations(self, category_of: Mapping[Id | None, int]) -> None:
        annotations = self._document.annotations
        if self._report_text_ids():
            aliases = {s: row for i, row in self._image_of.items() for s in spellings(i)}
            self._image_of = aliases | self._image_of
        image = annotations.image_ids.mapped(lambda i: self._image_of.get(i, _NO_IMAGE))
        columns, masks = annotations.table()
        columns |= {
            "image": image,
            "category_id": _categories(annotations.category_ids, category_of),
            "source": np.full(len(image), self._source, np.int32),
        }
        if not any(isinstance(e, CocoImage) and e.file_name for e in self._document.images):
            columns["lacks"] = columns["lacks"] & ~np.uint8(Field.ISCROWD)  # LVIS has no crowds
        if self._repeated and (rows := self._add_repeated(columns, masks)):
            self._image_of = {i: rows.get(row, row) for i, row in self._image_of.items()}
            image = annotations.image_ids.mapped(lambda i: self._image_of.get(i, _NO_IMAGE))
        self._report_dangling(columns, np.flatnonzero(image == _NO_IMAGE))
        self._report_keypoints(columns, image)
        broken_images = [self._report_broken(b, n) for n, b in annotations.broken.items()]

        annotated = self._builder.annotated_images()
        kept = np.flatnonzero((image != _NO_IMAGE) & ~np.isin(image, annotated))
        self._builder.add_objects(columns | {"image": image}, masks, kept)
        if lost := [row for row in broken_images if row is not None]:
            for row in np.setdiff1d(lost, self._builder.annotated_images()):
                self._builder.images[row].damaged = True

    def _add_repeated(self, columns: Columns, masks: Texts) -> dict[int, int]:
        """Add the images that an earlier file lists. Return the new rows of those that need one."""
        builder, images, rows = self._builder, list(self._repeated), {}
        earlier, later = (
            _versions_of(images, builder.blocks),
            _versions_of(images, [(columns, masks)]),
        )
        broken = {self._image_of_broken(b) for b in self._document.annotations.broken.values()}
        different = [image for image in images if later[image].objects != earlier[image].objects]
        for image in different:
            builder.report_versions(image, self._file)
        if self._split == "val" and not builder.every_version:  # they are used only for validation
            builder.forget_annotations(different)
        for image, entry in self._repeated.items():
            first, split = builder.images[image], self._split_of(image)
            has_same_size = all(
                new == old or not (new or old > 0)
                for new, old in zip((entry.height, entry.width), first.size_hw, strict=True)
            )
            is_same = later[image] == earlier[image] and has_same_size and image not in broken
            if is_same or not builder.every_version:
                builder.add_image(first.file, split)
            else:
                rows[image] = builder.add_version(image, split)
            self._describe(rows.get(image, image), entry)
        return rows

    def _describe(self, image: int, entry: CocoImage) -> None:
        record = self._builder.images[image]
        if self._split == "val" or not record.id:  # predictions refer to this one
            record.id = str(entry.id)
        if record.source < 0:
            record.source = self._source
            self._builder.declare_size(image, entry.height, entry.width)

    def _split_of(self, image: int) -> str | None:
        return self._split or split_of(self._builder.images[image].file)

    def _image_of_broken(self, record: Broken) -> int | None:
        image_id = record.image_id
        return self._image_of.get(image_id) if isinstance(image_id, int | str) else None

    def _named_images(self) -> list[CocoImage]:
        named = []
        for position, entry in enumerate(self._document.images):
            if isinstance(entry, CocoImage) and (entry.file_name or entry.coco_url):
                named.append(entry)
                continue
            broken = entry if isinstance(entry, Broken) else _NO_FILE_NAME
            self._report_syntax(broken, f"images[{position}]", None)
            self._lost_images.update(spellings(entry.id) if isinstance(entry.id, int | str) else ())
        return named

    def _report_text_ids(self) -> bool:
        """Report ids that are strings, and return whether there are any."""
        annotations, categories = self._document.annotations, self._document.categories
        ids_of_kind: dict[str, list[Any]] = {
            "image": [*self._image_of, *annotations.image_ids.distinct],
            "annotation": [annotations.text_id],
            "category": [*(c.id for c in categories), *annotations.category_ids.distinct],
        }
        kinds = [kind for kind, ids in ids_of_kind.items() if str in set(map(type, ids))]
        if kinds:
            example = next(i for i in ids_of_kind[kinds[0]] if isinstance(i, str))
            message = f"{kinds[0]} ids are strings, such as {example[:40]!r}"
            self._builder.report_compatibility("id-unsafe", message, self._file)
        return bool(kinds)

    def _report_dangling(self, columns: Columns, rows: Integers) -> None:
        image_ids = self._document.annotations.image_ids
        ids, positions = (columns[name][rows].tolist() for name in ("id", "position"))
        for row, number, position in zip(rows.tolist(), ids, positions, strict=True):
            if (image_id := image_ids[row]) not in self._lost_images:
                message = f"no image has the id {image_id!r}"
                record = name_annotation(number, position)
                self._builder.report("id-dangling", message, self._file, record=record)

    def _report_keypoints(self, columns: Columns, images: Integers) -> None:
        """Report the annotations that do not have the keypoints that their category declares."""
        annotations = self._document.annotations
        declared = {
            spelling: len(category.keypoints)
            for category in self._document.categories
            if isinstance(category, CocoCategory) and isinstance(category.keypoints, list)
            for spelling in spellings(category.id)
        }
        for row, values in annotations.keypoint_values.items():
            category = annotations.category_ids[row]
            expected = 0 if category is None else declared.get(category, 0)
            if expected and values != 3 * expected and images[row] != _NO_IMAGE:
                self._builder.report_compatibility(
                    "target-count-mismatch",
                    f"an annotation has {values} keypoint values, but its category's "
                    f"{counted(expected, 'keypoint')} need {3 * expected}",
                    self._file,
                    record=name_annotation(columns["id"][row], columns["position"][row]),
                    samples=(self._builder.sample(int(images[row])),),
                    why="Keypoints are identified by position, and a loader cannot stack these.",
                    help="Write 0, 0, 0 for a keypoint that is not labeled.",
                )

    def _report_broken(self, record: Broken, position: int) -> int | None:
        """Report an unreadable annotation, and return its image row if that is known."""
        image = self._image_of_broken(record)
        number = record.id if isinstance(record.id, int) else NO_ID
        self._report_syntax(record, name_annotation(number, position), image)
        return image

    def _report_syntax(self, broken: Broken, record: str, image: int | None) -> None:
        self._builder.report_syntax(
            broken.cause, broken.message, self._file, record=record, image=image
        )


def _categories(written: Ids, category_of: Mapping[Id | None, int]) -> Integers:
    """Map a file's category ids to the shared ids.

    An undeclared id stays as written, unless the shared numbering uses it for a class.
    """
    taken = set(category_of.values())
    return written.mapped(
        lambda i: category_of.get(i, i if isinstance(i, int) and i not in taken else NO_ID)
    )


class _Version(NamedTuple):
    """One file's annotations of one image, in no order."""

    objects: Counter[int]  # hashes of their classes, boxes and masks
    flaws: Counter[int]  # hashes of their boxes, missing fields and bad ids


def _versions_of(
    images: Sequence[int], blocks: Iterable[tuple[Columns, Texts]]
) -> defaultdict[int, _Version]:
    """Summarize the objects of these images. Each block holds those of one file."""
    versions = defaultdict[int, _Version](lambda: _Version(Counter(), Counter()))
    for columns, masks in blocks:
        rows = np.flatnonzero(np.isin(columns["image"], images))
        ids, uses = np.unique(columns["id"], return_counts=True)
        has_bad_id = np.isin(columns["id"][rows], ids[(ids == 0) | (uses > 1) & (ids != NO_ID)])
        fields = (columns[n][rows].tolist() for n in ("image", "category_id", "crowd", "lacks"))
        for row, is_bad, image, category, crowd, lacks in zip(
            rows.tolist(), has_bad_id.tolist(), *fields, strict=True
        ):
            box, mask = columns["boxes"][row].tobytes(), masks.raw(row).translate(None, b" \t\r\n")
            versions[image].objects[hash((category, crowd, box, mask))] += 1
            if lacks or is_bad:
                versions[image].flaws[hash((box, lacks, is_bad))] += 1
    return versions
