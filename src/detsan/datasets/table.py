"""The columnar table that every reader fills. It keeps invalid values and their locations."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from detsan.detection.arrays import Flags, Floats, Integers
from detsan.detection.boxes import BoxConvention
from detsan.detection.targets import Objects
from detsan.findings import Finding, Location, Sample
from detsan.formats import Format

MaskReading = Literal["instances", "classes", "components"]

NO_ID = -1


class Field(IntFlag):
    """The fields of a COCO annotation that pycocotools requires and detsan does not."""

    ID = 1
    BBOX = 2
    AREA = 4
    ISCROWD = 8


class Texts:
    """Many strings stored in one buffer.

    A forked DataLoader worker copies every memory page whose Python objects it touches. A buffer
    avoids that.
    """

    def __init__(self, buffer: NDArray[np.uint8], starts: Integers, lengths: Integers) -> None:
        self.buffer, self.starts, self.lengths = buffer, starts, lengths

    @classmethod
    def pack(cls, items: Sequence[bytes | msgspec.Raw]) -> "Texts":
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        buffer = io.BytesIO()  # bytes.join would use 80 more bytes per item
        buffer.writelines(items)
        return cls(
            np.frombuffer(buffer.getvalue(), np.uint8), np.cumsum(lengths) - lengths, lengths
        )

    @classmethod
    def of(cls, items: Sequence[str]) -> "Texts":
        return cls.pack([item.encode(errors="surrogatepass") for item in items])

    @classmethod
    def chain(cls, parts: Sequence["Texts"]) -> "Texts":
        if len(parts) == 1:  # avoid a copy: it may be huge
            return parts[0]
        offsets = accumulate((len(part.buffer) for part in parts), initial=0)
        return cls(
            np.concatenate([part.buffer for part in parts]),
            np.concatenate([part.starts + n for part, n in zip(parts, offsets, strict=False)]),
            np.concatenate([part.lengths for part in parts]),
        )

    def take(self, rows: Integers) -> "Texts":
        return Texts(self.buffer, self.starts[rows], self.lengths[rows])

    def raw(self, row: int) -> bytes:
        start = self.starts[row]
        return self.buffer[start : start + self.lengths[row]].tobytes()

    def with_commas(self, rows: Integers) -> bytes:
        """Join these rows with commas. Rows already joined in the buffer are copied together."""
        starts = self.starts[rows]
        ends = starts + self.lengths[rows]
        apart = starts[1:] != ends[:-1] + 1
        apart[~apart] = self.buffer[ends[:-1][~apart]] != ord(",")
        firsts, lasts = starts[1:][apart].tolist(), ends[:-1][apart].tolist()
        spans = zip([*starts[:1], *firsts], [*lasts, *ends[-1:]], strict=True)
        view = self.buffer.data
        return b",".join([view[start:end] for start, end in spans])

    def __getitem__(self, row: int) -> str:
        return self.raw(row).decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        view = self.buffer.data
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return (str(view[start : start + n], "utf-8", "surrogatepass") for start, n in spans)

    def __len__(self) -> int:
        return len(self.starts)


@dataclass(frozen=True)
class ImageTable:
    """One row per image, even if several splits list it, or else one per version of its objects."""

    file: Texts  # relative to the dataset's root, with forward slashes; it may not exist
    id: Texts  # COCO's id; "" in other formats
    declared_size_hw: Floats  # (M, 2) from the annotations or the mask file; NaN if not given
    source: Integers  # (M,) its annotation file in `Dataset.sources`; -1 where it has none
    damaged: Flags  # (M,) whether its annotations are missing or unreliable as a whole
    first: Integers  # (M,) the first row with its file, which is its own unless it is a version

    def __len__(self) -> int:
        return len(self.source)


@dataclass(frozen=True)
class ObjectTable:
    """One row per annotation, sorted by image and then by position in the file."""

    image: Integers  # (N,) rows of the image table
    boxes: Floats  # (N, 4) as written, in `Dataset.convention`
    label: Integers  # (N,) index into `Dataset.class_names`; -1 where the class is not declared
    category_id: Integers  # (N,) the class id used in the files
    crowd: Flags  # (N,) COCO's iscrowd: a region to ignore, not an object to find
    difficult: Flags  # (N,) VOC's difficult
    segmentation: Texts  # COCO's JSON (polygons in the boxes' units, or RLE); "" for no mask
    source: Integers  # (N,) its file in `Dataset.sources`
    position: Integers  # (N,) from 0, among the file's annotations, lines, objects or masks
    id: Integers  # (N,) the id of its annotation or task, or its value in a mask file; else NO_ID
    line: Integers  # (N,) from 1; 0 if the format does not use lines
    lacks: Integers  # (N,) the `Field`s missing from a COCO annotation

    @property
    def has_mask(self) -> Flags:
        return self.segmentation.lengths > 0

    def __len__(self) -> int:
        return len(self.image)


@dataclass(frozen=True)
class Traits:
    """What the rules need to know about a format, so that they need not know its name."""

    class_ids: bool = False  # whether the files number the classes; if not, detsan does
    file_per_image: bool = False  # if not, each file is a separate export with its own faults
    mask_files: bool = False  # whether boxes and declared sizes are measured from mask files
    optional_files: bool = False  # whether an image with no annotation file is background
    record: str = ""  # names an object in its file, from its {id}, {position} and {image}
    for_ultralytics: bool = False  # whether a data.yaml describes it


@dataclass(frozen=True)
class Dataset:
    """A detection dataset, as written in its files. Images and objects are addressed by row."""

    root: Path
    format: Format
    traits: Traits
    convention: BoxConvention
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]  # per class, the id used in the files
    images: ImageTable
    objects: ObjectTable
    splits: Mapping[str, Integers]  # image rows, under "train", "val", "test" or "unsplit"
    sources: Texts  # the annotation files, relative to the root
    lists: tuple[str, ...] = ()  # the lists of images that were read
    findings: tuple[Finding, ...] = ()  # about records that could not be read
    compatibility: tuple[Finding, ...] = ()  # what detsan reads correctly, but other tools do not

    @cached_property
    def name(self) -> str:
        return self.root.resolve().name

    @property
    def has_masks(self) -> bool:
        return bool(self.objects.has_mask.any())

    def image_path(self, image: int) -> Path:
        return self.root / self.images.file[image]

    def objects_of(self, image: int) -> Integers:
        """Return the object rows of one image, in ascending order. There may be none."""
        return np.arange(self._first_object[image], self._first_object[image + 1])

    def boxes_in(self, image_size_hw: Floats, rows: Integers | slice = slice(None)) -> Objects:
        """Return these objects' boxes with the (M, 2) image sizes that place them in pixels."""
        table = self.objects
        return Objects(table.boxes[rows], table.image[rows], image_size_hw, self.convention)

    def sample(self, image: int) -> Sample:
        """Return the `Sample` that identifies an image in a finding."""
        return Sample(self.name, int(image), self.images.file[image])

    def locate_image(self, image: int) -> Location | None:
        """Return the image's annotation file, if it has one."""
        source = self.images.source[image]
        return None if source < 0 else Location(str(self.root / self.sources[source]))

    def locate_object(self, row: int) -> Location:
        """Return the file and the line or record of an object."""
        objects = self.objects
        file = str(self.root / self.sources[objects.source[row]])
        if objects.line[row]:
            return Location(file, line=int(objects.line[row]))
        if template := self.traits.record:
            image = self.images.file[objects.image[row]].rpartition("/")[2]
            record = template.format(
                id=objects.id[row], position=objects.position[row], image=image
            )
            return Location(file, record=record)
        if self.format == "coco":
            return Location(file, record=name_annotation(objects.id[row], objects.position[row]))
        has_value = objects.id[row] != NO_ID
        return Location(file, record=f"value {objects.id[row]}" if has_value else None)

    @cached_property
    def _first_object(self) -> Integers:
        return np.searchsorted(self.objects.image, np.arange(len(self.images) + 1))


def name_annotation(annotation_id: int, position: int) -> str:
    """Name a COCO annotation by its id, or by its position if it has no integer id."""
    return f"annotations[{position}]" if annotation_id == NO_ID else f"annotation {annotation_id}"
