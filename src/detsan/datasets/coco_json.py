"""Decoding one COCO file: typed and fast where it is sound, record by record where it is not."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from detsan.datasets import text
from detsan.errors import DetsanError

Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Id = Number | str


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
    segmentation: msgspec.Raw = msgspec.Raw()  # most of the file, and seldom needed
    iscrowd: bool | float | None = None


class Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None


@dataclass(frozen=True)
class Broken:
    """A record that does not fit its type, and as much of it as helps to name it."""

    reason: str
    id: Any = None
    image_id: Any = None


ImageT = TypeVar("ImageT")
AnnotationT = TypeVar("AnnotationT")
CategoryT = TypeVar("CategoryT")
RecordT = TypeVar("RecordT")


class _Sections(msgspec.Struct, Generic[ImageT, AnnotationT, CategoryT]):
    images: list[ImageT] | None = None
    annotations: list[AnnotationT] | None = None
    categories: list[CategoryT] | None = None


@dataclass(frozen=True)
class Document:
    images: list[Image | Broken]
    annotations: list[Annotation | Broken]
    categories: list[Category | Broken]
    other_task: str | None  # what the file holds, where that is not objects


# Python writes these words, which JSON lacks. A null becomes NaN in the table.
_NOT_FINITE = re.compile(rb"(?<=[\[,:\s])(?:NaN|-?Infinity)(?=\s*[,\]}])")
_OTHER_TASKS = {b'"segments_info"': "panoptic segments", b'"caption"': "captions"}
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)")


def read_document(path: Path) -> Document:
    """Raises DetsanError where the file as a whole is not JSON, or not shaped like COCO."""
    data = _as_utf8(text.read_bytes(path))
    try:
        try:
            sections = _decode(data)
        except msgspec.DecodeError:
            sections = _decode(data := _NOT_FINITE.sub(b"null", data))
    except msgspec.ValidationError as error:
        raise DetsanError(f"{path} is not a COCO file: {error}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise DetsanError(f"{path} cannot be read: {_with_line(str(error), data)}") from error
    images, annotations = sections.images or [], sections.annotations or []
    other_task = _other_task(data, annotations) if images else "no list of images"
    return Document(images, annotations, sections.categories or [], other_task)


def _as_utf8(data: bytes) -> bytes:
    if data.isascii() and not text.wide_encoding(data):
        return data
    if not text.wide_encoding(data) and _is_utf8(data):
        return data.removeprefix(codecs.BOM_UTF8)
    return text.decode(data).encode()


def _is_utf8(data: bytes) -> bool:
    """In pieces, since one emoji makes a whole decoded file four times its size."""
    step = 1 << 20
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _decode(data: bytes) -> _Sections[Any, Any, Any]:
    try:
        return msgspec.json.decode(data, type=_Sections[Image, Annotation, Category], strict=False)
    except msgspec.ValidationError:
        raw = msgspec.json.decode(data, type=_Sections[msgspec.Raw, msgspec.Raw, msgspec.Raw])
    return _Sections(
        _decode_each(raw.images, Image),
        _decode_each(raw.annotations, Annotation),
        _decode_each(raw.categories, Category),
    )


def _decode_each(records: list[msgspec.Raw] | None, kind: type[RecordT]) -> list[RecordT | Broken]:
    decoder = msgspec.json.Decoder(kind, strict=False)

    def decode(record: msgspec.Raw) -> RecordT | Broken:
        try:
            return decoder.decode(record)
        except msgspec.ValidationError as error:
            return _broken(record, error)

    return [decode(record) for record in records or []]


def _broken(record: msgspec.Raw, error: msgspec.ValidationError) -> Broken:
    reason = str(error).replace("`", "").replace(" - at $.", " in ")
    try:
        fields = msgspec.json.decode(record, type=dict[str, Any])
    except msgspec.ValidationError:
        return Broken(reason)
    return Broken(reason[0].lower() + reason[1:], fields.get("id"), fields.get("image_id"))


def _other_task(data: bytes, annotations: list[Annotation | Broken]) -> str | None:
    if not annotations:
        return "images without annotations"
    if any(isinstance(a, Broken) or a.bbox or has_mask(a) for a in annotations):
        return None
    tasks = (task for key, task in _OTHER_TASKS.items() if key in data)
    return next(tasks, "labels of whole images")


def has_mask(annotation: Annotation) -> bool:
    """Exporters of boxes write [], [[]], {}, "" or null, and some indent even those."""
    segmentation = annotation.segmentation
    return len(segmentation) > 64 or bool(bytes(segmentation).translate(None, b'[]{}"nul \t\r\n'))


def _with_line(message: str, data: bytes) -> str:
    def line(offset: re.Match[str]) -> str:
        number = data.count(b"\n", 0, int(offset[1])) + 1
        return f" (line {number}, byte {offset[1]})"

    return _BYTE_OFFSET.sub(line, message)
