"""COCO: one JSON file a split, with boxes, polygons, run lengths and crowds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from detsan.datasets import segmentation, text
from detsan.datasets.builder import Builder, Record
from detsan.datasets.coco_json import Annotation, Broken, Document, Id, has_mask, read_document
from detsan.datasets.folders import Listing, as_posix, folder_of, name_of, stem_of
from detsan.datasets.matching import locate, split_of
from detsan.datasets.splits import split_named
from detsan.datasets.table import NO_ID, Dataset, name_annotation
from detsan.errors import DetsanError
from detsan.targets import BoxConvention

_SECTION = re.compile(r'"(images|annotations|licenses)"\s*:\s*\[')
_USUAL_NAME = re.compile(r"instances_\w+\.json|.*\.coco\.json")
_OTHER_TASK_NAMES = ("captions", "image_info", "labels", "panoptic", "person_keypoints", "stuff")
_SPLIT_ORDER = ("train", "val", "test", "trainval", None)
_FILES_TO_SNIFF = 20  # in a folder; more than that are one file an image, which COCO is not


def find_annotations(listing: Listing) -> list[str]:
    """The COCO files. Where some hold instances, those of COCO's other tasks are passed over."""
    files, misses = [], dict[str, int]()
    for file in listing.with_suffix(".json"):
        folder = folder_of(file)
        hopeful = misses.get(folder, 0) < _FILES_TO_SNIFF or re.search("annot|coco", name_of(file))
        # One with a usual name is COCO whatever it holds, so that a spoilt split is not lost.
        if _USUAL_NAME.fullmatch(name_of(file)) or (hopeful and _is_coco(listing.root / file)):
            files.append(file)
        else:
            misses[folder] = misses.get(folder, 0) + 1
    if any(name_of(file).startswith("instances") for file in files):
        return [file for file in files if not name_of(file).startswith(_OTHER_TASK_NAMES)]
    return files


def read_coco(listing: Listing, files: Sequence[str]) -> Dataset:
    builder = Builder(listing.root)
    return builder.finish("coco", BoxConvention("xywh"), _add_files(builder, listing, files))


def _add_files(builder: Builder, listing: Listing, files: Sequence[str]) -> dict[int, str]:
    """Gives the classes. The decoded files are freed on return, before the columns are built."""
    files = sorted(files, key=lambda file: _SPLIT_ORDER.index(_split_of(file)))
    documents = {file: read_document(listing.root / file) for file in files}
    if all(document.other_task for document in documents.values()):
        holds = documents[files[0]].other_task
        raise DetsanError(f"{listing.root / files[0]} is not detection data: it holds {holds}")
    documents = {file: document for file, document in documents.items() if not document.other_task}
    classes = _Classes(builder, documents)
    claimed: dict[tuple[str | None, int], str] = {}
    for file, document in documents.items():
        reader, split = _FileReader(builder, file, classes.category_of[file]), _split_of(file)
        for image in reader.add_images(document, listing):
            if (rival := claimed.setdefault((split, image), file)) != file:
                raise DetsanError(
                    f"{rival} and {file} in {listing.root} both annotate "
                    f"{builder.images[image].file}. Give the path of the one to read."
                )
        reader.add_annotations(document.annotations)
    return classes.names


def _is_coco(path: Path) -> bool:
    head = text.read_head(path)
    # A long list of categories may fill the head. Label Studio's notes.json has only a short one.
    long = len(head) > text.HEAD_BYTES // 8 and '"categories"' in head
    return not head.lstrip().startswith("[") and bool(long or _SECTION.search(head))


def _split_of(file: str) -> str | None:
    return split_named([stem_of(file)]) or split_of(file)


def _spellings(identifier: Id) -> tuple[Id, ...]:
    """Converters write 7 in one list and "7" in another."""
    if isinstance(identifier, int):
        return identifier, str(identifier)
    return (identifier, int(identifier)) if re.fullmatch(r"\d{1,18}", identifier) else (identifier,)


class _Classes:
    """One numbering of the classes for all files. Where the files disagree, names decide."""

    def __init__(self, builder: Builder, documents: Mapping[str, Document]) -> None:
        self._builder = builder
        self.names: dict[int, str] = {}
        self.category_of = {file: self._add(file, document) for file, document in documents.items()}

    def _add(self, file: str, document: Document) -> dict[Id | None, int]:
        earlier = {name: category for category, name in self.names.items()}
        category_of: dict[Id | None, int] = {}
        for identifier, name in self._declared(file, document):
            if identifier in category_of:
                if self.names[category_of[identifier]] != name:
                    message = f"two categories have the id {identifier}"
                    self._builder.report("id-duplicate", message, file, record=f"category {name}")
                continue
            own = next((n for n in _spellings(identifier) if isinstance(n, int) and n >= 0), None)
            if own is not None and (self.names.get(own) == name or not document.categories):
                category = own
            elif name in earlier:
                category = earlier[name]
            elif own is not None and own not in self.names:
                category = own
            else:
                category = next(n for n in count(1) if n not in self.names)
            if own is not None and self.names.get(own, name) != name and category != own:
                self._report_clash(file, own, name)
            self.names.setdefault(category, name)
            category_of |= dict.fromkeys(_spellings(identifier), category)
        return category_of

    def _declared(self, file: str, document: Document) -> Iterator[tuple[Id, str]]:
        if not document.categories:
            used = {a.category_id for a in document.annotations if not isinstance(a, Broken)}
            yield from ((i, str(i)) for i in sorted(used, key=str) if i is not None)
        for position, category in enumerate(document.categories):
            if isinstance(category, Broken):
                record = f"categories[{position}]"
                self._builder.report("annotation-syntax", category.reason, file, record=record)
            else:
                yield category.id, str(category.id if category.name is None else category.name)

    def _report_clash(self, file: str, category: int, name: str) -> None:
        self._builder.report(
            "id-duplicate",
            f"category {category} is {name!r} here, but {self.names[category]!r} in another file",
            file,
            severity="warning",
            why="detsan matches classes by name. A loader that goes by id confuses the two.",
            help="Give every file the same list of categories.",
        )


class _FileReader:
    """Adds one file's images, then its annotations."""

    def __init__(self, builder: Builder, file: str, category_of: Mapping[Id | None, int]) -> None:
        self._builder, self._file, self._category_of = builder, file, category_of
        self._source = builder.add_source(file)
        self._image_of: dict[Id, int] = {}
        self._lost_images: set[Id] = set()  # reported already, so their annotations are not

    def add_images(self, document: Document, listing: Listing) -> set[int]:
        builder, named = self._builder, []
        for position, entry in enumerate(document.images):
            if not isinstance(entry, Broken) and (written := entry.file_name or entry.coco_url):
                named.append((entry, as_posix(written)))
                continue
            reason = entry.reason if isinstance(entry, Broken) else "an image has no file_name"
            builder.report("annotation-syntax", reason, self._file, record=f"images[{position}]")
            self._lost_images.update(
                _spellings(entry.id) if isinstance(entry.id, int | str) else ()
            )
        files, split = (
            locate(listing, [path for _, path in named], self._file),
            _split_of(self._file),
        )
        for (entry, _), image_file in zip(named, files, strict=True):
            image = builder.add_image(image_file, split or split_of(image_file))
            if builder.images[image].source < 0:
                builder.images[image].source = self._source
                builder.declare_size(image, entry.height, entry.width)
            for spelling in _spellings(entry.id):
                first = self._image_of.setdefault(spelling, image)
            if first != image:
                message = f"{builder.images[first].file} has the same id, so whose are the objects?"
                self._report("id-duplicate", message, f"image {entry.id}", image)
                builder.images[first].damaged = builder.images[image].damaged = True
        return set(self._image_of.values())

    def add_annotations(self, annotations: Sequence[Annotation | Broken]) -> None:
        records, image_of, source = self._builder.records, self._image_of, self._source
        # An image that two splits share keeps the objects of the first.
        annotated = {record.image for record in records}
        start, faulty = len(records), set()
        for position, annotation in enumerate(annotations):
            if isinstance(annotation, Broken):
                faulty.add(
                    self._reject("annotation-syntax", annotation.reason, annotation, position)
                )
            elif (image := image_of.get(annotation.image_id)) is None:
                if annotation.image_id not in self._lost_images:
                    message = f"no image has the id {annotation.image_id!r}"
                    self._reject("id-dangling", message, annotation, position)
            elif image not in annotated:
                box = annotation.bbox
                if not (box and len(box) == 4) and not (
                    box := self._box_of_mask(annotation, position)
                ):
                    faulty.add(image)
                    continue
                category = self._category_of.get(annotation.category_id)
                if category is None:
                    category = self._undeclared(annotation.category_id)
                number = annotation.id if isinstance(annotation.id, int) else NO_ID
                mask = annotation.segmentation if has_mask(annotation) else b""
                crowd = bool(annotation.iscrowd)
                records.append(
                    Record(image, box, category, source, position, 0, number, mask, crowd)
                )
        if faulty:
            for lost in faulty - annotated - {record.image for record in records[start:]}:
                if lost is not None:
                    self._builder.images[lost].damaged = True

    def _undeclared(self, identifier: Id | None) -> int:
        """The id as written, unless the shared numbering gave that number to a class."""
        taken = identifier in self._category_of.values()
        return identifier if isinstance(identifier, int) and not taken else NO_ID

    def _box_of_mask(self, annotation: Annotation, position: int) -> tuple[float, ...] | None:
        """The box of an annotation that gives only a mask. Any other lack of one is reported."""
        if annotation.bbox:
            message = f"a bbox has {len(annotation.bbox)} numbers, not 4"
        elif not has_mask(annotation):
            message = "an annotation has neither a bbox nor a segmentation"
        else:
            try:
                x1, y1, x2, y2 = segmentation.extent_of(segmentation.parse(annotation.segmentation))
            except ValueError as error:
                message = f"an annotation has no bbox, and its mask cannot be read: {error}"
            else:
                message = "an annotation has no bbox, so the box round its mask is taken"
                self._reject("annotation-missing", message, annotation, position, severity="note")
                return x1, y1, x2 - x1, y2 - y1
        self._reject("annotation-syntax", message, annotation, position)
        return None

    def _reject(
        self, rule: str, message: str, annotation: Annotation | Broken, position: int, **fields: Any
    ) -> int | None:
        """Report an annotation, and give its image where that is known."""
        image_id = annotation.image_id
        image = self._image_of.get(image_id) if isinstance(image_id, int | str) else None
        number = annotation.id if isinstance(annotation.id, int) else NO_ID
        self._report(rule, message, name_annotation(number, position), image, **fields)
        return image

    def _report(self, rule: str, message: str, record: str, image: int | None, **more: Any) -> None:
        self._builder.report(rule, message, self._file, record=record, image=image, **more)
