"""The records of a COCO file, and its annotations as columns. One batch is decoded at a time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter
from types import GenericAlias
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from detsan.datasets import segmentation
from detsan.datasets.table import NO_ID, Field, Texts
from detsan.detection.arrays import Flags, Integers

Buffer = bytes | bytearray
Number = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**63 - 1)]
Id = Number | str
RecordT = TypeVar("RecordT")
NO_BOX_OR_MASK = "no-box-or-mask"  # a `Broken.cause`
_NO_MASK = b'[]{}"nul \t\r\n'  # box-only exports write [], [[]], {}, "" or null, maybe indented
_MAX_NO_MASK = 64


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS has only this
    height: float | None = None
    width: float | None = None


class CocoAnnotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    id: Id | None = None
    bbox: tuple[float | None, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # most of the file, and rarely needed
    iscrowd: bool | float | None = None
    area: Any = None  # detsan never uses it, so any value is accepted
    keypoints: Any = None  # they are only counted


class CocoCategory(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None
    keypoints: Any = None


@dataclass(frozen=True)
class Broken:
    """A record that does not match its type, with the ids needed to report it."""

    cause: str  # a fixed name for the kind of error
    message: str
    id: Any = None
    image_id: Any = None


def decode_list(data: Buffer, kind: type[RecordT]) -> list[RecordT | Broken]:
    """Decode a list of records, valid or not. Raises `msgspec.DecodeError` if it is not JSON."""
    decoder = msgspec.json.Decoder(GenericAlias(list, kind), strict=False)
    try:
        decoded: list[RecordT | Broken] = decoder.decode(data)
    except msgspec.ValidationError:
        records = msgspec.json.decode(data, type=list[msgspec.Raw])
        return [_decode_one(record, kind, decoder) for record in records]
    return decoded


def decode_records(records: list[msgspec.Raw], kind: type[RecordT]) -> list[RecordT | Broken]:
    return decode_list(b"[%b]" % b",".join(records), kind)


def _decode_one(record: msgspec.Raw, kind: type, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return decoder.decode(b"[%b]" % record)[0]
    except msgspec.ValidationError as error:
        message = str(error).replace("`", "").replace(" - at $[0].", " in ").split(" - at $")[0]
    cause, message = _cause(record, kind), message[0].lower() + message[1:]
    try:
        fields = msgspec.json.decode(record, type=dict[str, Any])
    except msgspec.ValidationError:
        return Broken(cause, message)
    return Broken(cause, message, fields.get("id"), fields.get("image_id"))


def _cause(record: msgspec.Raw, kind: type) -> str:
    """Name a record's first invalid field, or else the first required one that is missing."""
    try:
        values = msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return "not-an-object"
    decoders, required = _schema(kind)
    for name in filter(decoders.__contains__, values):
        try:
            decoders[name].decode(values[name])
        except msgspec.ValidationError:
            return f"invalid-{name}"
    return next((f"missing-{name}" for name in required if name not in values), "invalid-record")


@cache
def _schema(kind: type) -> tuple[dict[str, msgspec.json.Decoder[Any]], list[str]]:
    """Return a decoder for each field of a record type, and the names of the required fields."""
    fields = msgspec.structs.fields(kind)
    decoders = {field.name: msgspec.json.Decoder(field.type, strict=False) for field in fields}
    return decoders, [field.name for field in fields if field.required]


class Ids:
    """A column of ids. They are nearly always integers, but may be strings or missing."""

    _FIRST_CODE = -(2**63)  # strings and None get codes below the lowest `Number`

    def __init__(self) -> None:
        self._batches: list[Integers] = []
        self._code_of: dict[str | None, int] = {}
        self._count = 0

    def add(self, ids: list[Any]) -> None:
        if set(map(type, ids)) != {int}:
            ids = [i if isinstance(i, int) else self._code(i) for i in ids]
        self._batches.append(np.fromiter(ids, np.int64, len(ids)))
        self._count += len(ids)

    @property
    def distinct(self) -> list[Id | None]:
        return self._factored[0]

    def __getitem__(self, row: int) -> Id | None:
        return self.distinct[int(self._factored[1][row])]

    def __len__(self) -> int:
        return self._count

    def mapped(self, number_of: Callable[[Any], int]) -> Integers:
        """Apply `number_of` once per distinct id, and return the result for every row."""
        distinct, index = self._factored
        return np.fromiter(map(number_of, distinct), np.int64, len(distinct))[index]

    def _code(self, identifier: str | None) -> int:
        return self._code_of.setdefault(identifier, self._FIRST_CODE + len(self._code_of))

    @cached_property
    def _factored(self) -> tuple[list[Id | None], Integers]:
        codes, index = np.unique(np.concatenate(self._batches), return_inverse=True)
        return [*self._code_of, *codes[len(self._code_of) :].tolist()], index


class Annotations:
    """The readable annotations, one row each. `broken` holds the others, by position."""

    def __init__(self) -> None:
        self.image_ids, self.category_ids = Ids(), Ids()
        self.broken: dict[int, Broken] = {}
        self.text_id: str | None = None  # the first annotation id that is a string
        self.keypoint_values: dict[int, int] = {}  # how many numbers, in the rows that have any
        self._batches: list[dict[str, NDArray[Any]]] = []
        self._masks = bytearray()
        self.add([])

    def __len__(self) -> int:
        return len(self.image_ids) + len(self.broken)

    def table(self) -> tuple[dict[str, NDArray[Any]], Texts]:
        """Return the columns and the masks. Call it only once: it frees the batches."""
        batches, self._batches = self._batches, []
        columns = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
        spans = columns.pop("mask_start"), columns.pop("mask_length")
        return columns, Texts(np.frombuffer(self._masks, np.uint8), *spans)

    def add(self, batch: list[Any]) -> None:
        """Add the next records of the file. Each is a `CocoAnnotation` or a `Broken`."""
        start = len(self)
        position = np.arange(start, start + len(batch), dtype=np.int32)
        unboxed = np.zeros(len(batch), bool)
        if Broken in set(map(type, batch)) or {len(a.bbox or ()) for a in batch} != {4}:
            unboxed[:] = [isinstance(a, CocoAnnotation) and not a.bbox for a in batch]
            batch = list(map(_with_box, batch))
            valid = np.array([isinstance(a, CocoAnnotation) for a in batch], bool)
            self.broken |= {start + n: batch[n] for n in np.flatnonzero(~valid).tolist()}
            batch = [a for a in batch if isinstance(a, CocoAnnotation)]
            position, unboxed = position[valid], unboxed[valid]
        if any(map(attrgetter("keypoints"), batch)):
            lists = enumerate((a.keypoints for a in batch), len(self.image_ids))
            self.keypoint_values |= {row: len(k) for row, k in lists if k and isinstance(k, list)}
        self.image_ids.add([a.image_id for a in batch])
        self.category_ids.add([a.category_id for a in batch])
        ids, crowds = [a.id for a in batch], [a.iscrowd for a in batch]
        no_area = np.array([type(a.area) not in (float, int) for a in batch], bool)
        lacks = (
            _are_none(ids) * Field.ID.value
            | unboxed * Field.BBOX.value
            | no_area * Field.AREA.value
            | _are_none(crowds) * Field.ISCROWD.value
        )
        corners = chain.from_iterable([a.bbox for a in batch])
        mask_start, mask_length = self._keep_masks([a.segmentation for a in batch])
        columns: dict[str, NDArray[Any]] = {
            "boxes": np.fromiter(corners, float, 4 * len(batch)).reshape(-1, 4),
            "crowd": np.fromiter(crowds, bool, len(batch)),
            "position": position,
            "id": self._numbered(ids),
            "lacks": lacks.astype(np.uint8),
            "mask_start": mask_start,
            "mask_length": mask_length,
        }
        self._batches.append(columns)

    def _numbered(self, ids: list[Id | None]) -> Integers:
        if set(map(type, ids)) != {int}:
            self.text_id = self.text_id or next((i for i in ids if isinstance(i, str)), None)
            ids = [i if isinstance(i, int) else NO_ID for i in ids]
        return np.fromiter(ids, np.int64, len(ids))

    def _keep_masks(self, masks: Sequence[msgspec.Raw]) -> tuple[Integers, Integers]:
        lengths = np.fromiter(map(len, masks), np.int64, len(masks))
        starts = len(self._masks) + (lengths + 1).cumsum() - (lengths + 1)
        text = b",".join([*masks, b""])
        if not text.lstrip(_NO_MASK + b","):
            return starts, np.zeros_like(lengths)
        self._masks += text  # keep the commas, so that adjacent masks parse as one list
        short = np.flatnonzero(lengths <= _MAX_NO_MASK).tolist()
        lengths[[row for row in short if not _is_mask(masks[row])]] = 0
        return starts, lengths


def _is_mask(written: msgspec.Raw) -> bool:
    return bool(bytes(written).lstrip(_NO_MASK))


def _are_none(values: list[Any]) -> Flags:
    if None not in values:
        return np.zeros(len(values), bool)
    return np.array([value is None for value in values])


def _with_box(annotation: CocoAnnotation | Broken) -> CocoAnnotation | Broken:
    """Fill in a missing box from the mask. Return `Broken` if there is no usable box."""
    if isinstance(annotation, Broken) or len(annotation.bbox or ()) == 4:
        return annotation
    if annotation.bbox:
        cause, message = "value-count", f"a bbox has {len(annotation.bbox)} numbers, not 4"
    elif not _is_mask(annotation.segmentation):
        cause, message = NO_BOX_OR_MASK, "an annotation has neither a bbox nor a segmentation"
    else:
        try:
            x1, y1, x2, y2 = segmentation.extent_of(segmentation.parse(annotation.segmentation))
        except ValueError as error:
            cause = "invalid-segmentation"
            message = f"an annotation has no bbox, and its mask cannot be read: {error}"
        else:
            return msgspec.structs.replace(annotation, bbox=(x1, y1, x2 - x1, y2 - y1))
    return Broken(cause, message, annotation.id, annotation.image_id)


def spellings(identifier: Id) -> tuple[Id, ...]:
    """Return every way to write an id. Converters write 7 in one list and "7" in another."""
    if isinstance(identifier, int):
        return identifier, str(identifier)
    return (identifier, int(identifier)) if re.fullmatch(r"\d{1,18}", identifier) else (identifier,)
