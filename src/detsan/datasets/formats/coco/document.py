"""Decodes one COCO file into its images, categories and annotations."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from detsan.datasets import text
from detsan.datasets.formats.coco.annotations import NO_BOX_OR_MASK, Annotations
from detsan.datasets.formats.coco.json_pieces import Rest, take_pieces
from detsan.datasets.formats.coco.records import (
    Annotation,
    Broken,
    Buffer,
    Category,
    Image,
    decode_list,
    decode_records,
)
from detsan.datasets.limits import MAX_JSON_BYTES
from detsan.decoding import UTF8, Encoding, encoding_of

_OTHER_TASKS = {b'"segments_info"': "panoptic segments", b'"caption"': "captions"}
_RECORDS_AT_ONCE = 1024
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
# Python writes these words, which are not valid JSON. Starting with a literal keeps the scan fast.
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
    other_task: str | None  # what the file holds, if it is not object annotations
    encoding: Encoding


def read_document(path: Path) -> Document:
    """Decode a file. Raises `UnreadableFileError` if it is not JSON or not structured like COCO."""
    annotations = Annotations()
    try:
        with text.opened(path, MAX_JSON_BYTES) as file:
            rest = take_pieces(file, "annotations", partial(_add_piece, annotations))
        encoding = encoding_of(rest.data)
        sections = _sections(path, rest, _as_utf8(rest.data, encoding))
        records = sections.annotations or []
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            annotations.add(decode_records(records[start : start + _RECORDS_AT_ONCE], Annotation))
        images = decode_records(sections.images or [], Image)
        categories = decode_records(sections.categories or [], Category)
    except RecursionError as error:
        raise text.UnreadableFileError(path, "cannot be read: it is nested too deeply") from error
    other_task = _other_task(annotations, records) if images else "no list of images"
    return Document(images, annotations, categories, other_task, encoding)


def _add_piece(annotations: Annotations, piece: bytes) -> bool:
    data = piece if piece.isascii() else _as_utf8(piece, encoding_of(piece))
    try:
        try:
            records = decode_list(data, Annotation)
        except msgspec.DecodeError:
            records = decode_list(_with_nulls(data), Annotation)
    except msgspec.DecodeError:
        return False
    annotations.add(records)
    return True


def _sections(path: Path, rest: Rest, data: Buffer) -> _Sections:
    try:
        try:
            return msgspec.json.decode(data, type=_Sections)
        except msgspec.DecodeError:
            return msgspec.json.decode(data := _with_nulls(data), type=_Sections)
    except msgspec.ValidationError as error:
        raise text.UnreadableFileError(path, f"is not a COCO file: {error}") from error
    except msgspec.DecodeError as error:
        problem, end = f"cannot be read: {error}", len(data) - 1  # a truncated file has no offset
        if offset := _BYTE_OFFSET.search(problem):
            end = int(offset[1])
            problem = _BYTE_OFFSET.sub(f"(byte {end + rest.gap_bytes:,})", problem)
        line = 1 + data.count(b"\n", 0, end) + rest.gap_lines
        raise text.InvalidSyntaxError(path, problem, line) from error


def _as_utf8(data: Buffer, encoding: Encoding) -> Buffer:
    """Return the bytes for msgspec, which reads only UTF-8."""
    return data if encoding == UTF8 else encoding.decode(data).encode()


def _with_nulls(data: Buffer) -> Buffer:
    """Replace NaN and Infinity with null, which becomes NaN in the table."""
    for pattern in _NOT_FINITE:
        data = pattern.sub(b"null", data)
    return data


def _other_task(annotations: Annotations, last_records: list[msgspec.Raw]) -> str | None:
    """Describe what the file holds instead of objects, or return None if it holds objects."""
    if not last_records:
        return UNANNOTATED
    if annotations.image_ids or any(b.cause != NO_BOX_OR_MASK for b in annotations.broken.values()):
        return None
    tasks = (task for key, task in _OTHER_TASKS.items() if key in bytes(last_records[0]))
    return next(tasks, "labels of whole images")
