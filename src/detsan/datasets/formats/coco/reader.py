"""Finds a dataset's COCO files, gives their classes one numbering, and reads them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from unicodedata import normalize

from detsan.datasets import text
from detsan.datasets.folders import Listing, folder_of, name_of, stem_of
from detsan.datasets.formats.coco.document import UNANNOTATED, CocoDocument, read_document
from detsan.datasets.formats.coco.file_reader import FileReader
from detsan.datasets.formats.coco.records import Broken, Id, spellings
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, Source
from detsan.datasets.formats.reading.pairing import FILES_TO_SNIFF, split_of_source
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import normalise_class_name
from detsan.detection.targets import BoxConvention
from detsan.errors import DetsanError

_SECTION = re.compile(r'"(images|annotations|licenses)"\s*:\s*\[')
_USUAL_NAME = re.compile(r"instances_\w+\.json|.*\.coco\.json")
_OTHER_TASK_NAMES = ("captions", "image_info", "labels", "panoptic", "person_keypoints", "stuff")


def find_annotations(listing: Listing) -> list[str]:
    """Find the COCO files. If there are instances files, skip those for COCO's other tasks."""
    files, misses = [], dict[str, int]()
    for file in listing.with_suffix(".json"):
        folder = folder_of(file)
        worth_reading = misses.get(folder, 0) < FILES_TO_SNIFF or re.search(
            "annot|coco", name_of(file)
        )
        # A standard name counts as COCO whatever the content, so that a corrupt split is reported.
        if _USUAL_NAME.fullmatch(name_of(file)) or (
            worth_reading and _is_coco(listing.root / file)
        ):
            files.append(file)
        else:
            misses[folder] = misses.get(folder, 0) + 1
    # An empty val.json next to a valid train.json can be recognized only by its name.
    folders = {folder_of(file) for file in files if stem_of(file).lower() in SPLIT_OF_WORD}
    files += [
        file
        for file in listing.with_suffix(".json")
        if folder_of(file) in folders
        and stem_of(file).lower() in SPLIT_OF_WORD
        and file not in files
    ]
    if any(name_of(file).startswith("instances") for file in files):
        return [file for file in files if not name_of(file).startswith(_OTHER_TASK_NAMES)]
    return files


def read_coco(source: Source) -> Dataset:
    builder = Builder(source.listing.root, source.every_version)
    if not source.files:
        raise DetsanError(f"found no COCO JSON in {builder.root}")
    classes = _add_files(builder, source.listing, source.files)
    return builder.finish("coco", Traits(class_ids=True), BoxConvention("xywh"), classes)


def _add_files(builder: Builder, listing: Listing, files: Sequence[str]) -> dict[int, str]:
    """Add the files to the builder, and return the class name of each category id.

    This is a separate function so that the decoded files are freed before the columns are built.
    """
    documents = _read_documents(builder, files)
    numbering = _Numbering(builder, documents)
    images_of_file: dict[str, set[int]] = {}
    for file, document in documents.items():
        reader = FileReader(builder, file, document)
        images = reader.add_images(listing)
        for other_file, other_images in images_of_file.items():
            if split_of_source(other_file) == split_of_source(file) and (
                shared := images & other_images
            ):
                raise DetsanError(
                    f"{other_file} and {file} in {listing.root} both annotate "
                    f"{builder.images[min(shared)].file}. Give the path of the one to read."
                )
        images_of_file[file] = images
        reader.add_annotations(numbering.category_of[file])
    return numbering.names


def _read_documents(builder: Builder, files: Sequence[str]) -> dict[str, CocoDocument]:
    """Read the files that hold objects. A corrupt file is a finding, or raises if none is left."""
    documents = builder.parse_files(
        "coco", files, lambda file: read_document(builder.root / file), lambda d: not d.other_task
    )
    usable = {file: document for file, document in documents.items() if not document.other_task}
    if not usable:
        file, document = next(iter(documents.items()))
        holds = document.other_task
        raise DetsanError(f"{builder.root / file} is not detection data: it holds {holds}")
    unread = {"train", "val"} - set(map(split_of_source, usable))
    for file, document in documents.items():
        if document.other_task == UNANNOTATED and split_of_source(file) in unread:
            message = f"{name_of(file)} lists images but no annotations, so it is skipped"
            builder.report("annotation-missing", message, file, help="Export the split again.")
    return usable


def _is_coco(path: Path) -> bool:
    head = text.read_head(path)
    # A long list of categories may fill the head. Label Studio's notes.json has a short list.
    long = len(head) > text.HEAD_BYTES // 8 and '"categories"' in head
    return not head.lstrip().startswith("[") and bool(long or _SECTION.search(head))


class _Numbering:
    """Maps each file's category ids to shared ids. If files disagree, classes match by name."""

    def __init__(self, builder: Builder, documents: Mapping[str, CocoDocument]) -> None:
        self._builder = builder
        self.names: dict[int, str] = {}
        self.category_of = {file: self._add(file, document) for file, document in documents.items()}

    def _add(self, file: str, document: CocoDocument) -> dict[Id | None, int]:
        earlier = {name: category for category, name in self.names.items()}
        category_of: dict[Id | None, int] = {}
        for identifier, name in self._declared(file, document):
            if identifier in category_of:
                if self.names[category_of[identifier]] != name:
                    message = f"two categories have the id {identifier}"
                    self._builder.report("id-duplicate", message, file, record=f"category {name}")
                continue
            written = next(
                (n for n in spellings(identifier) if isinstance(n, int) and n >= 0), None
            )
            if written is not None and (self.names.get(written) == name or not document.categories):
                category = written
            elif name in earlier:
                category = earlier[name]
            elif written is not None and written not in self.names:
                category = written
            else:
                category = next(n for n in count(1) if n not in self.names)
            if (
                written is not None
                and self.names.get(written, name) != name
                and category != written
            ):
                self._report_clash(file, written, name)
            self.names.setdefault(category, name)
            category_of |= dict.fromkeys(spellings(identifier), category)
        return category_of

    def _declared(self, file: str, document: CocoDocument) -> Iterator[tuple[Id, str]]:
        if not document.categories:
            message = "there are no categories, so classes are known only by their ids"
            self._builder.report_compatibility(
                "annotation-missing", message, file, help="Add a categories list."
            )
            used = document.annotations.category_ids.distinct
            yield from ((i, str(i)) for i in sorted(used, key=str) if i is not None)
        for position, category in enumerate(document.categories):
            if isinstance(category, Broken):
                record = f"categories[{position}]"
                self._builder.report_syntax(category.cause, category.message, file, record=record)
            else:
                name = str(category.id if category.name is None else category.name)
                yield category.id, normalize("NFC", name)

    def _report_clash(self, file: str, category: int, name: str) -> None:
        if normalise_class_name(name) == normalise_class_name(self.names[category]):
            return  # class-name-variant reports this
        self._builder.report(
            "id-duplicate",
            f"category {category} is {name!r} here, but {self.names[category]!r} in another file",
            file,
            severity="warning",
            why="detsan matches classes by name. A loader that matches by id confuses the two.",
            help="Give every file the same list of categories.",
        )


READER = Reader("COCO JSON", Rank.EXPORT, find_annotations, read_coco, (".json",))
