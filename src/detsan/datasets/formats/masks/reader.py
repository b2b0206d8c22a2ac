"""Reads mask files into the table.

Each file is decoded once, and its objects are stored as compressed RLE, as in COCO.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec

from detsan.datasets.folders import Listing
from detsan.datasets.formats.masks import id_maps
from detsan.datasets.formats.masks.id_maps import Regions
from detsan.datasets.formats.masks.layout import find_layout
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest, Record
from detsan.datasets.formats.reading.split_lists import assign_splits
from detsan.datasets.images.failures import MAY_BE_VALID
from detsan.datasets.images.files import UnreadableImageError, in_threads
from detsan.datasets.limits import LimitError
from detsan.datasets.segmentation import Rle, compress
from detsan.datasets.table import NO_ID, Dataset, MaskReading, Traits
from detsan.detection.boxes import BoxConvention
from detsan.findings import Finding

_ONE_CLASS = {1: "object"}

# Occlusion splits about one object in ten into pieces, and rarely into many.
_SPLIT_SHARE = 0.3
_MIN_SPLIT = 3
_MANY_BLOBS_ALONE = 4
_MANY_BLOBS = 8


class _Shape(NamedTuple):
    value: int
    box_xyxy: tuple[int, int, int, int]
    rle: bytes


@dataclass
class _MaskFile:
    file: str
    size_hw: tuple[int, int] | None = None
    shapes: list[_Shape] = field(default_factory=list)
    blob_counts: list[int] = field(default_factory=list)  # per shape; only without --masks
    problem: Finding | None = None


def find_masks(listing: Listing) -> list[str]:
    layout = find_layout(listing)
    return [*layout.id_maps.values(), *chain.from_iterable(layout.object_files.values())]


def read_masks(request: ReadRequest) -> Dataset:
    listing, reading = request.listing, request.masks
    builder, layout = Builder(listing.root), find_layout(listing)

    def decode_all(image_file: str) -> list[_MaskFile]:
        if id_map := layout.id_maps.get(image_file):
            return [_decode(listing.root, id_map, reading, one_object=False)]
        files = layout.object_files.get(image_file, [])
        return [_decode(listing.root, file, reading, one_object=True) for file in files]

    decoded = list(in_threads(decode_all, layout.images))
    for image_file, files in zip(layout.images, decoded, strict=True):
        _add_files(builder, builder.add_image(image_file), files, reading)
    _report_merged(builder, decoded)
    for orphan in layout.orphans:
        builder.report("image-missing", "this mask has no image", orphan)
    assign_splits(builder, listing)
    classes = _ONE_CLASS
    if reading == "classes":
        classes = {r.category_id: id_maps.name_value(r.category_id) for r in builder.records}
    traits = Traits(file_per_image=True, mask_files=True)
    return builder.finish("masks", traits, BoxConvention("xyxy"), classes)


def _decode(root: Path, file: str, reading: MaskReading | None, one_object: bool) -> _MaskFile:
    try:
        return _find_shapes(root, file, reading, one_object)
    except UnreadableImageError as error:
        reason, may_be_valid = error.reason, error.may_be_valid
    except LimitError as error:
        reason, may_be_valid = str(error), True
    message, texts = f"the mask cannot be read: {reason}", MAY_BE_VALID if may_be_valid else {}
    return _MaskFile(file, problem=Finding("image-unreadable", message, "error", **texts))


def _find_shapes(root: Path, file: str, reading: MaskReading | None, one_object: bool) -> _MaskFile:
    id_map = id_maps.read_id_map(root / file)
    regions = Regions.of(id_map)
    mask = _MaskFile(file, regions.size_hw)
    if (planes := id_maps.count_planes(root / file)) > 1:
        message = f"a mask is a stack of {planes:,} planes, and only the first is read"
        mask.problem = Finding("image-stack", message, "warning")
    if id_maps.is_smoothed(regions):
        message = f"a mask has smoothed or JPEG edges, which give it {len(regions):,} values"
        if reading != "components":
            hint = "--masks components would threshold it"
            mask.problem = Finding("mask-not-binary", f"{message}; {hint}", "error")
            return mask
        mask.problem = Finding("mask-not-binary", f"{message}; it is thresholded at 50%", "note")
        id_map = id_maps.thresholded(id_map)
        regions = Regions.of(id_map)
    if one_object and not len(regions):
        mask.problem = Finding("mask-empty", "an object's mask is empty", "warning")
    elif len(regions) > 1 and (reading == "components" or (one_object and reading != "classes")):
        regions = Regions.of(id_map != 0)

    if not one_object and reading is None:
        mask.blob_counts = id_maps.count_substantial_blobs(regions).tolist()
    elif not one_object and reading != "instances":
        regions = regions.blobs
    mask.shapes = list(_shapes(regions))
    return mask


def _shapes(regions: Regions) -> Iterator[_Shape]:
    parts = regions.values.tolist(), regions.boxes_xyxy().tolist(), regions.run_lengths()
    for value, box, lengths in zip(*parts, strict=True):
        counts = compress(lengths, regions.size_hw)["counts"]
        yield _Shape(value, tuple(box), msgspec.json.encode(Rle(regions.size_hw, counts.decode())))


def _add_files(
    builder: Builder, image: int, files: list[_MaskFile], reading: MaskReading | None
) -> None:
    sizes = Counter(mask.size_hw for mask in files if mask.size_hw)
    height, width = max(sizes, key=sizes.__getitem__, default=(0, 0))
    builder.declare_size(image, height, width)
    entry, before, has_problem = builder.images[image], len(builder.records), not files
    for mask in files:
        source = builder.add_source(mask.file)
        entry.source = source if entry.source < 0 else entry.source
        if mask.size_hw not in (None, (height, width)):
            message = f"a mask is not {width} x {height}, like the image's other masks"
            mask.problem, mask.shapes = Finding("mask-size-mismatch", message, "error"), []
        if mask.problem:
            builder.add_finding(mask.problem, mask.file, image=image)
            has_problem |= mask.problem.severity != "note"
        for position, shape in enumerate(mask.shapes):
            category = shape.value if reading == "classes" else 1
            value = shape.value if len(mask.shapes) > 1 else NO_ID
            builder.records.append(
                Record(image, shape.box_xyxy, category, source, position, 0, value, shape.rle)
            )
    entry.damaged = has_problem and len(builder.records) == before


def _report_merged(builder: Builder, decoded: list[list[_MaskFile]]) -> None:
    """Report mask values that seem to cover several objects.

    A value with two blobs counts as one occluded object, unless that is common in the dataset.
    """
    counts = [count for files in decoded for mask in files for count in mask.blob_counts]
    is_common = sum(count > 1 for count in counts) >= max(_MIN_SPLIT, _SPLIT_SHARE * len(counts))
    for image, files in enumerate(decoded):
        for mask in files:
            many = _MANY_BLOBS_ALONE if len(mask.shapes) == 1 else _MANY_BLOBS
            blobs = max(mask.blob_counts, default=0)
            if blobs >= (2 if is_common else many):
                value = id_maps.name_value(mask.shapes[mask.blob_counts.index(blobs)].value)
                message = f"the value {value} covers {blobs} separate blobs"
                builder.report("mask-merged", message, mask.file, image=image, certainty="likely")
                builder.images[image].damaged = True


READER = Reader("PNG masks", Rank.MASKS, find_masks, read_masks)
