"""Parses VOC's XML files, pairs them with their images, and reads them into the table."""

import re
from os.path import splitext

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, folded, folder_of, joined, name_of, stem_of
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import (
    in_fitting_folders,
    in_same_folders,
    pair,
    split_of,
)
from detsan.datasets.formats.reading.parsed_images import (
    ParsedImage,
    Place,
    TableFiller,
    number_classes,
)
from detsan.datasets.formats.reading.shapes import Shape
from detsan.datasets.formats.reading.split_lists import assign_splits
from detsan.datasets.formats.reading.xml_tree import InvalidXmlError, XmlElement, parse_xml
from detsan.datasets.limits import MAX_XML_BYTES
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.detection.boxes import BoxConvention

_TRAITS = Traits(file_per_image=True)
_ROOT_TAG = re.compile(r"<annotation[\s>]")
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find_annotations(listing: Listing) -> list[str]:
    return in_fitting_folders(listing, ".xml", _ROOT_TAG.search)


def read_voc(request: ReadRequest) -> Dataset:
    listing, builder = request.listing, Builder(request.listing.root)
    files = {file: parsed for file in request.files if (parsed := _parse_file(builder, file))}
    pairs = _pair_with_images(listing, {file: parsed.image for file, parsed in files.items()})
    classes = number_classes(entry for parsed in files.values() for entry in parsed.objects)
    filler = TableFiller(builder, _TRAITS, classes, has_masks=False)
    for image_file in sorted({*pairs, *in_same_folders(pairs, listing.images)}):
        image = builder.add_image(image_file)
        if file := pairs.get(image_file):
            filler.add_findings(file, files[file], image)
            filler.add_objects(image, builder.add_source(file), files[file])
        else:
            builder.images[image].damaged = True
    assign_splits(builder, listing, lambda file: split_of(file) or split_of(pairs.get(file, "")))
    return builder.finish("voc", _TRAITS, BoxConvention("xyxy"), classes)


def _pair_with_images(listing: Listing, written: dict[str, str]) -> dict[str, str]:
    """Pair images with XML files by name, then by <filename>, which is often out of date.

    `written` gives the <filename> of each XML file.
    """
    images = [image for image in listing.images if name_of(folder_of(image)) not in _MASK_FOLDERS]
    pairs = _without_namesakes(pair(written, images), written)
    unpaired = sorted(set(written) - set(pairs.values()))
    free = [image for image in images if image not in pairs]
    pairs |= pair(unpaired, free, lambda file: stem_of(written[file]))
    folders = {folder_of(file): folder_of(image) for image, file in pairs.items()}
    for file in sorted(set(written) - set(pairs.values())):
        suffix = written[file].removeprefix(stem_of(written[file]))
        folder = folders.get(folder_of(file), folder_of(file))
        pairs.setdefault(joined(folder, stem_of(file) + (suffix or ".jpg")), file)
    return pairs


def _without_namesakes(pairs: dict[str, str], written: dict[str, str]) -> dict[str, str]:
    """Remove the pair of a.png and a.xml, if a.xml names an a.tif that exists."""

    def is_named(image: str, file: str) -> bool:
        return folded(written[file]).endswith(folded(splitext(image)[1]))

    settled = {file for image, file in pairs.items() if is_named(image, file)}
    return {i: file for i, file in pairs.items() if file not in settled or is_named(i, file)}


def _parse_file(builder: Builder, file: str) -> ParsedImage | None:
    """Parse one file. Return None for valid XML that is not a VOC annotation."""
    parsed = ParsedImage("")
    try:
        root = parse_xml(builder.read_text(file, MAX_XML_BYTES))
    except InvalidXmlError as error:
        parsed.lose_record(error.cause, error.message, Place(0, error.line))
        return parsed
    except text.UnreadableFileError as error:
        parsed.lose_record(error.cause, f"{name_of(file)} {error.problem}")
        return parsed
    if root.tag != "annotation":
        return None
    parsed.image = name_of(as_posix(root.value("filename")))
    parsed.declare_size(root.value("size", "height"), root.value("size", "width"))
    for position, element in enumerate(root.walk("object")):
        with parsed.reading(place := Place(position, element.line)):
            _add_object(parsed, element, place)
    return parsed


def _add_object(parsed: ParsedImage, element: XmlElement, place: Place) -> None:
    if not (name := element.value("name")):
        raise InvalidRecordError("missing-name", "an object has no <name>")
    if element.find("bndbox") is None:
        raise InvalidRecordError(
            "missing-bndbox", f"the object {text.quoted(name)} has no <bndbox>"
        )
    box = tuple(_corner(element, tag) for tag in CORNERS)
    difficult = element.value("difficult").lower() in ("1", "1.0", "true")
    parsed.add(name, Shape(box), place, difficult=difficult)


def _corner(element: XmlElement, tag: str) -> float:
    if not (written := element.value("bndbox", tag)):
        raise InvalidRecordError(f"missing-{tag}", f"a box has no <{tag}>")
    try:
        return float(written)
    except ValueError:
        value = f"<{tag}> {text.quoted(written)}"
        if re.fullmatch(r"-?\d+,\d+", written):
            raise InvalidRecordError("decimal-comma", f"{value} has a decimal comma") from None
        raise InvalidRecordError("not-a-number", f"{value} is not a number") from None


READER = Reader("Pascal VOC XML", Rank.EXPORT, find_annotations, read_voc)
