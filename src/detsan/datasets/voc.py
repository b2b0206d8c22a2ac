"""Reads Pascal VOC: one XML file per image, and split lists in ImageSets."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from unicodedata import normalize
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from detsan.datasets import text
from detsan.datasets.builder import Builder, Record
from detsan.datasets.folders import Listing, as_posix, folder_of, joined, name_of, stem_of
from detsan.datasets.imagesets import assign_splits
from detsan.datasets.limits import MAX_XML_BYTES
from detsan.datasets.matching import beside, pair, split_of
from detsan.datasets.table import Dataset
from detsan.targets import BoxConvention

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT_TAG = re.compile(r"<annotation[\s>]")
_DECLARATION = re.compile(r"\A(\s*)<\?xml[^>]*\?>")
_OBJECT_OR_COMMENT = re.compile(r"<!--.*?-->|(<object[\s>/])", re.DOTALL)
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")
_FILES_TO_SNIFF = 5


@dataclass(frozen=True)
class _Object:
    name: str
    box: tuple[float, ...]
    difficult: bool
    position: int
    line: int


@dataclass
class _Document:
    file_name: str = ""
    size_hw: tuple[float | None, float | None] = (None, None)
    objects: list[_Object] = field(default_factory=list)
    faults: list[tuple[str, int | None]] = field(default_factory=list)  # message and line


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


def read_voc(listing: Listing) -> Dataset:
    builder = Builder(listing.root)
    parsed = {file: _parse(listing, file) for file in find_annotations(listing)}
    documents = {file: document for file, document in parsed.items() if document}
    pairs = _pair_with_images(listing, documents)
    names = sorted({entry.name for document in documents.values() for entry in document.objects})
    category_of = {name: category for category, name in enumerate(names, 1)}

    for image_file in sorted({*pairs, *beside(pairs, listing.images)}):
        image = builder.add_image(image_file)
        if file := pairs.get(image_file):
            _add_document(builder, image, file, documents[file], category_of)
        else:
            builder.images[image].damaged = True
    assign_splits(builder, listing, lambda file: split_of(file) or split_of(pairs.get(file, "")))
    return builder.finish("voc", BoxConvention("xyxy"), dict(enumerate(names, 1)))


def _is_voc(listing: Listing, file: str) -> bool:
    return bool(_ROOT_TAG.search(text.read_head(listing.root / file)))


def _pair_with_images(listing: Listing, documents: dict[str, _Document]) -> dict[str, str]:
    """Pair images with XML files by name, then by <filename>, which is often out of date."""
    images = [image for image in listing.images if name_of(folder_of(image)) not in _MASK_FOLDERS]
    pairs = pair(documents, images)
    strays = sorted(set(documents) - set(pairs.values()))
    free = [image for image in images if image not in pairs]
    pairs |= pair(strays, free, lambda file: stem_of(documents[file].file_name))
    folders = {folder_of(file): folder_of(image) for image, file in pairs.items()}
    for file in sorted(set(documents) - set(pairs.values())):
        suffix = documents[file].file_name.removeprefix(stem_of(documents[file].file_name))
        folder = folders.get(folder_of(file), folder_of(file))
        pairs.setdefault(joined(folder, stem_of(file) + (suffix or ".jpg")), file)
    return pairs


def _add_document(
    builder: Builder, image: int, file: str, document: _Document, category_of: dict[str, int]
) -> None:
    source = builder.images[image].source = builder.add_source(file)
    builder.declare_size(image, *document.size_hw)
    builder.images[image].damaged = bool(document.faults) and not document.objects
    for message, line in document.faults:
        builder.report("annotation-syntax", message, file, line=line, image=image)
    builder.records += [
        Record(image, o.box, category_of[o.name], source, o.position, o.line, difficult=o.difficult)
        for o in document.objects
    ]


def _parse(listing: Listing, file: str) -> _Document | None:
    """Parse one file. Return None for valid XML that is not a VOC annotation."""
    try:
        # The text is already decoded, and the declared encoding is often wrong after editing.
        content = _DECLARATION.sub(r"\1", text.read_text(listing.root / file, MAX_XML_BYTES))
        root = ElementTree.fromstring(content)
    except ParseError as error:
        return _Document(faults=[(f"the XML is broken: {error}", error.position[0])])
    except DefusedXmlException:
        return _Document(faults=[("the XML declares entities, which are not expanded", None)])
    except text.SpoiltFileError as error:
        return _Document(faults=[(f"{name_of(file)} {error.problem}", None)])
    if root.tag != "annotation":
        return None

    size_hw = (_side(root, "height"), _side(root, "width"))
    document = _Document(name_of(as_posix(root.findtext("filename", ""))), size_hw)
    lines = _lines_of_objects(content)
    for position, (element, line) in enumerate(zip(root.iter("object"), lines, strict=False)):
        try:
            document.objects.append(_parse_object(element, position, line))
        except ValueError as error:
            document.faults.append((str(error), line))
    return document


def _lines_of_objects(content: str) -> list[int]:
    """Return the line of each <object>. ElementTree does not keep line numbers."""
    lines, line, offset = [], 1, 0
    for match in _OBJECT_OR_COMMENT.finditer(content):
        if match[1]:
            line, offset = line + content.count("\n", offset, match.start()), match.start()
            lines.append(line)
    return lines


def _side(root: Element, side: str) -> float | None:
    try:
        return float(root.findtext(f"size/{side}", ""))
    except ValueError:
        return None


def _parse_object(element: Element, position: int, line: int) -> _Object:
    if not (name := element.findtext("name", "").strip()):
        raise ValueError("an object has no <name>")
    if element.find("bndbox") is None:
        raise ValueError(f"the object {text.quoted(name)} has no <bndbox>")
    box = tuple(_corner(element, tag) for tag in CORNERS)
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return _Object(normalize("NFC", name), box, difficult, position, line)


def _corner(element: Element, tag: str) -> float:
    if not (written := element.findtext(f"bndbox/{tag}", "").strip()):
        raise ValueError(f"a box has no <{tag}>")
    try:
        return float(written)
    except ValueError:
        cause = "has a decimal comma" if re.fullmatch(r"-?\d+,\d+", written) else "is not a number"
        raise ValueError(f"<{tag}> {text.quoted(written)} {cause}") from None
