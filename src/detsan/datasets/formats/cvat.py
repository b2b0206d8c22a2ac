"""Reads "CVAT for images": one XML file for a task or a project."""

import re

import numpy as np

from detsan.datasets import text
from detsan.datasets.folders import Listing, joined
from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import find_by_head
from detsan.datasets.formats.reading.parsed_images import ParsedImage, Place, build_dataset
from detsan.datasets.formats.reading.xml_tree import InvalidXmlError, XmlElement, parse_xml
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError

_ROOT_TAG = re.compile(r"<annotations[\s>].*<(version|meta|image|track)[\s>]", re.DOTALL)


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(listing, (".xml",), _ROOT_TAG.search)


def read_cvat(request: ReadRequest) -> Dataset:
    builder = Builder(request.listing.root, request.every_version)
    parsed_images = builder.parse_files("cvat", request.files, lambda f: _read_images(builder, f))
    if not request.listing.images:
        for of_file in parsed_images.values():
            _move_into_subsets(of_file)
    return build_dataset(builder, request.listing, "cvat", Traits(), parsed_images)


def _read_images(builder: Builder, file: str) -> list[ParsedImage]:
    path = builder.root / file
    try:
        root = parse_xml(builder.read_text(file))
    except InvalidXmlError as error:
        problem = f"cannot be read: {error.message}"
        raise text.InvalidSyntaxError(path, problem, error.line, error.cause) from error
    if track := root.find("track"):
        problem = 'is "CVAT for video", which is not read. Export it as "CVAT for images".'
        raise text.UnreadableFileError(path, problem, track.line)
    return [_read_image(image) for image in root.children if image.tag == "image"]


def _move_into_subsets(parsed_images: list[ParsedImage]) -> None:
    """Tell images apart by their folders: a name is unique only within its subset."""
    if len({parsed.image for parsed in parsed_images}) < len(parsed_images):
        for parsed in parsed_images:
            parsed.image = parsed.image and joined(parsed.subset, parsed.image)


def _read_image(image: XmlElement) -> ParsedImage:
    about = image.attributes
    parsed = ParsedImage(about.get("name", ""), subset=about.get("subset", ""))
    parsed.declare_size(about.get("height"), about.get("width"))
    with parsed.reading(Place(0, image.line)):
        if not parsed.image:
            raise InvalidRecordError("missing-file_name", "an <image> has no name")
    for position, element in enumerate(image.children):
        with parsed.reading(place := Place(position, element.line)):
            if shape := _read_shape(element, parsed.size_hw):
                # The parts of a hidden object are grouped. Boxes are grouped to relate objects.
                group = element.attributes.get("group_id", "0")
                is_part = group != "0" and element.tag in ("polygon", "mask")
                parsed.add(
                    element.attributes.get("label"), shape, place, group if is_part else None
                )
            elif element.tag != "tag":  # it describes the whole image
                parsed.skip(element.tag, place)
    parsed.join_groups()
    return parsed


def _read_shape(element: XmlElement, size_hw: shapes.Size) -> shapes.Shape | None:
    def numbers(*names: str) -> list[float]:
        return [shapes.number(element.attributes.get(name), name) for name in names]

    degrees = shapes.number(element.attributes.get("rotation") or 0, "rotation")
    if element.tag == "box":
        left, top, right, bottom = box = numbers("xtl", "ytl", "xbr", "ybr")
        return shapes.rectangle(box, degrees, ((left + right) / 2, (top + bottom) / 2))
    if element.tag == "ellipse":
        return shapes.ellipse(*[*numbers("cx", "cy", "rx", "ry"), degrees])
    if element.tag == "polygon":
        pairs = element.attributes.get("points", "").split(";")
        return shapes.polygon(shapes.points_of([p.split(",") for p in pairs if p.strip()]))
    if element.tag == "mask":
        box = numbers("left", "top", "width", "height")
        return _painted(element.attributes.get("rle", ""), box, size_hw)
    return None


def _painted(rle: str, box_xywh: list[float], size_hw: shapes.Size) -> shapes.Shape:
    """Read a mask, whose runs cover its box row by row, starting with background."""
    shapes.require_fit((box_xywh[3], box_xywh[2]), size_hw)
    try:
        left, top, width, height = (int(np.int32(int(value))) for value in box_xywh)
        runs = [int(run) for run in rle.split(",")]
        if min(runs) < 0 or not width or sum(runs) != height * width:
            raise ValueError
    except (ValueError, OverflowError):
        raise InvalidRecordError("invalid-mask", "a mask's rle does not fit its box") from None
    return shapes.painted(np.cumsum(runs)[: len(runs) // 2 * 2], (left, top, width), size_hw)


READER = Reader("CVAT XML", Rank.ORIGINAL, find_annotations, read_cvat, (".xml",))
