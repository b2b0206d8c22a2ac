"""The record types of a COCO file. Lists are decoded at once, or one by one if that fails."""

from dataclasses import dataclass
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, TypeVar

import msgspec

Buffer = bytes | bytearray
Number = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**63 - 1)]
Id = Number | str
RecordT = TypeVar("RecordT")


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS has only this
    height: float | None = None
    width: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    id: Id | None = None
    bbox: tuple[float | None, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # most of the file, and rarely needed
    iscrowd: bool | float | None = None
    area: Any = None  # detsan never uses it, so any value is accepted
    keypoints: Any = None  # they are only counted


class Category(msgspec.Struct, gc=False):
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
