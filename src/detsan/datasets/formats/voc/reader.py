"""Pairs VOC's XML files with their images, and reads them into the table."""

import re
from collections import defaultdict
from os.path import splitext

from detsan.datasets import text
from detsan.datasets.builder import Builder, Record
from detsan.datasets.folders import Listing, folded, folder_of, joined, name_of, stem_of
from detsan.datasets.formats.voc.document import Document, read_document
from detsan.datasets.matching import in_same_folders, pair, split_of
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.split_lists import assign_splits
from detsan.datasets.table import Dataset, Traits
from detsan.detection.targets import BoxConvention

_ROOT_TAG = re.compile(r"<annotation[\s>]")
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")
_FILES_TO_SNIFF = 5


def find_annotations(listing: Listing) -> list[str]:
    """Find all the XML files, valid or not, in the folders that hold VOC annotations."""
    folders = defaultdict(list)
    for file in listing.with_suffix(".xml"):
        folders[folder_of(file)].append(file)
    return [
        file
        for files in folders.values()
        if any(_is_voc(listing, file) for file in files[:_FILES_TO_SNIFF])
        for file in files
    ]


def read_voc(source: Source) -> Dataset:
    listing, builder = source.listing, Builder(source.listing.root)
    parsed = {file: read_document(builder, file) for file in source.files}
    documents = {file: document for file, document in parsed.items() if document}
    pairs = _pair_with_images(listing, documents)
    names = sorted({entry.name for document in documents.values() for entry in document.objects})
    category_of = {name: category for category, name in enumerate(names, 1)}

    for image_file in sorted({*pairs, *in_same_folders(pairs, listing.images)}):
        image = builder.add_image(image_file)
        if file := pairs.get(image_file):
            _add_document(builder, image, file, documents[file], category_of)
        else:
            builder.images[image].damaged = True
    assign_splits(builder, listing, lambda file: split_of(file) or split_of(pairs.get(file, "")))
    traits = Traits(file_per_image=True)
    return builder.finish("voc", traits, BoxConvention("xyxy"), dict(enumerate(names, 1)))


def _is_voc(listing: Listing, file: str) -> bool:
    return bool(_ROOT_TAG.search(text.read_head(listing.root / file)))


def _pair_with_images(listing: Listing, documents: dict[str, Document]) -> dict[str, str]:
    """Pair images with XML files by name, then by <filename>, which is often out of date."""
    images = [image for image in listing.images if name_of(folder_of(image)) not in _MASK_FOLDERS]
    pairs = _without_namesakes(pair(documents, images), documents)
    unpaired = sorted(set(documents) - set(pairs.values()))
    free = [image for image in images if image not in pairs]
    pairs |= pair(unpaired, free, lambda file: stem_of(documents[file].file_name))
    folders = {folder_of(file): folder_of(image) for image, file in pairs.items()}
    for file in sorted(set(documents) - set(pairs.values())):
        suffix = documents[file].file_name.removeprefix(stem_of(documents[file].file_name))
        folder = folders.get(folder_of(file), folder_of(file))
        pairs.setdefault(joined(folder, stem_of(file) + (suffix or ".jpg")), file)
    return pairs


def _without_namesakes(pairs: dict[str, str], documents: dict[str, Document]) -> dict[str, str]:
    """If a.xml names a.tif, it does not also describe the a.png next to it."""

    def is_named(image: str, file: str) -> bool:
        return folded(documents[file].file_name).endswith(folded(splitext(image)[1]))

    settled = {file for image, file in pairs.items() if is_named(image, file)}
    return {i: file for i, file in pairs.items() if file not in settled or is_named(i, file)}


def _add_document(
    builder: Builder, image: int, file: str, document: Document, category_of: dict[str, int]
) -> None:
    source = builder.images[image].source = builder.add_source(file)
    builder.declare_size(image, *document.size_hw)
    builder.images[image].damaged = bool(document.problems) and not document.objects
    for problem in document.problems:
        builder.report_syntax(problem.cause, problem.message, file, line=problem.line, image=image)
    builder.records += [
        Record(image, o.box, category_of[o.name], source, o.position, o.line, difficult=o.difficult)
        for o in document.objects
    ]


READER = Reader("Pascal VOC XML", Rank.EXPORT, find_annotations, read_voc)
