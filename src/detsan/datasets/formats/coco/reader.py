"""Finds a dataset's COCO files, and reads them into the table."""

import re
from collections.abc import Sequence
from pathlib import Path

from detsan.datasets import text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, folder_of, name_of, stem_of
from detsan.datasets.formats.coco.categories import Numbering
from detsan.datasets.formats.coco.document import UNANNOTATED, Document, read_document
from detsan.datasets.formats.coco.file_reader import FileReader
from detsan.datasets.matching import split_of_source
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.datasets.table import Dataset, Traits
from detsan.detection.targets import BoxConvention
from detsan.errors import DetsanError

_SECTION = re.compile(r'"(images|annotations|licenses)"\s*:\s*\[')
_USUAL_NAME = re.compile(r"instances_\w+\.json|.*\.coco\.json")
_OTHER_TASK_NAMES = ("captions", "image_info", "labels", "panoptic", "person_keypoints", "stuff")
_SPLIT_ORDER = ("train", "val", "test", "trainval", None)
_FILES_TO_SNIFF = 20  # per folder; more suggests one file per image, which is not COCO


def find_annotations(listing: Listing) -> list[str]:
    """Find the COCO files. If there are instances files, skip those for COCO's other tasks."""
    files, misses = [], dict[str, int]()
    for file in listing.with_suffix(".json"):
        folder = folder_of(file)
        worth_reading = misses.get(folder, 0) < _FILES_TO_SNIFF or re.search(
            "annot|coco", name_of(file)
        )
        # A standard name counts as COCO whatever the content, so that a corrupt split is reported.
        if _USUAL_NAME.fullmatch(name_of(file)) or (
            worth_reading and _is_coco(listing.root / file)
        ):
            files.append(file)
        else:
            misses[folder] = misses.get(folder, 0) + 1
    # An empty val.json next to a valid train.json can be recognised only by its name.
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
    numbering = Numbering(builder, documents)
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


def _read_documents(builder: Builder, files: Sequence[str]) -> dict[str, Document]:
    """Read the files that hold objects. A corrupt file is a finding, or raises if none is left."""
    documents, corrupt = {}, {}
    for file in sorted(files, key=lambda file: _SPLIT_ORDER.index(split_of_source(file))):
        try:
            documents[file] = read_document(builder.root / file)
        except text.UnreadableFileError as error:
            corrupt[file] = error
    usable = {file: document for file, document in documents.items() if not document.other_task}
    if not usable and corrupt:
        raise next(iter(corrupt.values()))
    if not usable:
        file, document = next(iter(documents.items()))
        holds = document.other_task
        raise DetsanError(f"{builder.root / file} is not detection data: it holds {holds}")
    for file, failure in corrupt.items():
        builder.report_unreadable(file, failure)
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


READER = Reader("COCO JSON", Rank.EXPORT, find_annotations, read_coco, (".json",))
