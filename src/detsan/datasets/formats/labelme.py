"""Reads LabelMe: one JSON file per image. AnyLabeling and X-AnyLabeling save the same."""

import base64
import io
import math
import re
from typing import Any

import numpy as np
from PIL import Image

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, folded, name_of, stem_of
from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import in_fitting_folders, locate, pair
from detsan.datasets.formats.reading.parsed_images import (
    ParsedImage,
    Place,
    build_dataset,
    fields_of,
    items_of,
)
from detsan.datasets.limits import MAX_EMBEDDED_PIXELS
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.findings import counted

_TRAITS = Traits(file_per_image=True, record="shapes[{position}]")
_KEY = re.compile(r'"imagePath"\s*:|"imageData"\s*:|"shapes"\s*:\s*\[\s*(\]|\{\s*"(label|points))')
_NO_OBJECT = ("__ignore__", "_background_")
_POLYGONS = ("polygon", "rotation", "oriented_rectangle")


def find_annotations(listing: Listing) -> list[str]:
    """Find LabelMe's files. Among them, one named after an image counts even if it is corrupt."""
    return [
        file
        for file in in_fitting_folders(listing, ".json", _KEY.search)
        if listing.is_named_after_image(file) or _KEY.search(text.read_head(listing.root / file))
    ]


def read_labelme(request: ReadRequest) -> Dataset:
    listing, builder = request.listing, Builder(request.listing.root)
    parsed_images = {file: _read_image(builder, file) for file in request.files}
    paired: dict[str, list[str]] = {}
    for image, file in pair(parsed_images, listing.images).items():
        paired.setdefault(file, []).append(image)
    file_of: dict[str, str] = {}
    # imagePath is out of date after renaming, so the file's own name counts first.
    for file in sorted(parsed_images, key=lambda file: file not in paired):
        parsed = parsed_images[file]
        written = as_posix(parsed.image) or f"{stem_of(file)}.jpg"
        images = paired.get(file) or locate(listing, [written], file)
        named = (image for image in images if folded(name_of(image)) == folded(name_of(written)))
        parsed.image = next(named, images[0])
        if (first := file_of.setdefault(parsed.image, file)) != file:
            message = f"{name_of(file)} is not read, since {first} annotates the same image"
            advice = "Remove one of the files, or correct its imagePath."
            builder.report("annotation-unread", message, file, severity="warning", help=advice)
    chosen = {file: [parsed_images[file]] for _, file in sorted(file_of.items())}
    return build_dataset(builder, listing, "labelme", _TRAITS, chosen)


def _read_image(builder: Builder, file: str) -> ParsedImage:
    parsed = ParsedImage("")
    try:
        content = builder.read_json(file)
    except text.UnreadableFileError as error:
        parsed.lose(error.finding(), Place(0, error.line) if error.line else None)
        return parsed
    with parsed.reading(None):
        document = fields_of(content, name_of(file))
        parsed.image = str(document.get("imagePath") or "")
        parsed.declare_size(document.get("imageHeight"), document.get("imageWidth"))
        for position, entry in enumerate(items_of(document.get("shapes"), '"shapes"')):
            with parsed.reading(place := Place(position)):
                _add_shape(parsed, fields_of(entry, "a shape"), place)
    parsed.join_groups()
    return parsed


def _add_shape(parsed: ParsedImage, entry: dict[str, Any], place: Place) -> None:
    label, kind = entry.get("label"), str(entry.get("shape_type") or "polygon").strip().lower()
    if label in _NO_OBJECT or kind not in ("rectangle", "circle", "mask", *_POLYGONS):
        parsed.skip(str(label) if label in _NO_OBJECT else kind, place)
        return
    points = shapes.points_of(entry.get("points"))
    if kind in _POLYGONS:
        shape = shapes.polygon(points)
    elif len(points) != 2 and (kind, len(points)) != ("rectangle", 4):
        message = f"a {kind} has {counted(len(points), 'point')}, not 2"
        raise InvalidRecordError("value-count", message)
    elif kind == "circle":
        (x, y), radius = points[0].tolist(), math.dist(*points)
        shape = shapes.ellipse(x, y, radius, radius)
    elif kind == "mask":
        shape = _painted(entry.get("mask"), shapes.box_around(points), parsed.size_hw)
    else:
        shape = shapes.box_around(points)
    group = entry.get("group_id")
    parsed.add(label, shape, place, None if group is None else str(group))


def _painted(encoded: Any, box: shapes.Shape, size_hw: shapes.Size) -> shapes.Shape:
    """Read a mask, which is a PNG of its box in base64."""
    try:
        left, top = (int(np.int32(int(edge))) for edge in box.box_xyxy[:2])
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as image:
            _require_small(image.height, image.width, size_hw)
            patch = np.asarray(image.convert("L")) > 0
    except InvalidRecordError:
        raise
    except Exception as error:  # the decoders share no base class
        raise InvalidRecordError("invalid-mask", "a shape's mask cannot be decoded") from error
    edges = np.flatnonzero(np.diff(patch.ravel(), prepend=False, append=False))
    return shapes.painted(edges, (left, top, patch.shape[1]), size_hw)


def _require_small(height: int, width: int, size_hw: shapes.Size) -> None:
    shapes.require_fit((height, width), size_hw)
    if height * width > MAX_EMBEDDED_PIXELS:
        message = f"a mask has {height * width:,} pixels, and the limit is {MAX_EMBEDDED_PIXELS:,}"
        raise InvalidRecordError("mask-too-large", message)


READER = Reader("LabelMe JSON", Rank.ORIGINAL, find_annotations, read_labelme)
