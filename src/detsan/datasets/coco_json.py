"""One COCO file, from its bytes to its images, categories and annotations."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from detsan.datasets import text
from detsan.datasets.coco_annotations import SHAPELESS, Annotations
from detsan.datasets.coco_records import Broken, Category, Image, decode_records
from detsan.datasets.limits import MOST_JSON_BYTES

_OTHER_TASKS = {b'"segments_info"': "panoptic segments", b'"caption"': "captions"}
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
# Python writes these words, which JSON lacks. Each pattern starts with its word, to scan quickly.
_NOT_FINITE = [
    re.compile(rb"%b(?<=[\[,:\s]%b)(?=\s*[,\]}])" % (word, word))
    for word in (b"NaN", b"-Infinity", b"Infinity")
]

UNANNOTATED = "images without annotations"


class _Sections(msgspec.Struct):
    images: list[msgspec.Raw] | None = None
    annotations: list[msgspec.Raw] | None = None
    categories: list[msgspec.Raw] | None = None


@dataclass(frozen=True)
class Document:
    images: list[Image | Broken]
    annotations: Annotations
    categories: list[Category | Broken]
    other_task: str | None  # what the file holds, where that is not objects
    odd_encoding: str | None


def read_document(path: Path) -> Document:
    """Raises `SpoiltFileError` where the file as a whole is not JSON, or not shaped like COCO."""
    data = text.read_buffer(path, MOST_JSON_BYTES)
    if odd_encoding := text.odd_encoding(data):
        if odd_encoding == text.MARKED_UTF8:
            del data[: len(codecs.BOM_UTF8)]
        else:
            data = bytearray(text.decode(bytes(data)).encode(errors="replace"))
    try:
        try:
            sections = msgspec.json.decode(data, type=_Sections)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            sections = msgspec.json.decode(data := _with_nulls(data), type=_Sections)
        return _document(data, sections, odd_encoding)
    except msgspec.ValidationError as error:
        raise text.SpoiltFileError(path, f"is not a COCO file: {error}") from error
    except msgspec.DecodeError as error:
        offset = _BYTE_OFFSET.search(str(error))
        line = data.count(b"\n", 0, int(offset[1])) + 1 if offset else None
        raise text.SpoiltFileError(path, f"cannot be read: {error}", line) from error
    except RecursionError as error:
        raise text.SpoiltFileError(path, "cannot be read: it is nested too deeply") from error


def _with_nulls(data: bytearray) -> bytearray:
    """A null becomes NaN in the table."""
    for pattern in _NOT_FINITE:
        if pattern.search(data):
            data = bytearray(pattern.sub(b"null", data))
    return data


def _document(data: bytearray, sections: _Sections, odd_encoding: str | None) -> Document:
    images = decode_records(sections.images or [], Image)
    categories = decode_records(sections.categories or [], Category)
    first = bytes(sections.annotations[0]) if sections.annotations else b""
    sections.images = sections.categories = None  # they view the buffer, which is now reused
    annotations = Annotations(data, sections.annotations or [])
    other_task = _other_task(annotations, first) if images else "no list of images"
    return Document(images, annotations, categories, other_task, odd_encoding)


def _other_task(annotations: Annotations, first_record: bytes) -> str | None:
    if not first_record:
        return UNANNOTATED
    if annotations.image_ids or any(b.reason != SHAPELESS for b in annotations.broken.values()):
        return None
    tasks = (task for key, task in _OTHER_TASKS.items() if key in first_record)
    return next(tasks, "labels of whole images")
