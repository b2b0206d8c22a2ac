"""Decodes one COCO file into its images, categories and annotations."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from detsan.datasets import text
from detsan.datasets.formats.coco.records import (
    NO_BOX_OR_MASK,
    Annotations,
    Broken,
    Buffer,
    CocoAnnotation,
    CocoCategory,
    CocoImage,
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
_BLOCK_BYTES = 1 << 18  # small enough to stay in the CPU cache
_MAX_PIECE_BYTES = 1 << 24
_MAX_GUESSES = 3  # for the start of the list; nested objects may use the same key
_OVERLAP_BYTES = 256


class _Sections(msgspec.Struct):
    images: list[msgspec.Raw] | None = None
    annotations: list[msgspec.Raw] | None = None
    categories: list[msgspec.Raw] | None = None


@dataclass(frozen=True)
class _Rest:
    """The file without the records that were removed. It is valid JSON if the file is."""

    data: bytearray
    gap_bytes: int = 0  # the size of the removed records
    gap_lines: int = 0


@dataclass(frozen=True)
class CocoDocument:
    images: list[CocoImage | Broken]
    annotations: Annotations
    categories: list[CocoCategory | Broken]
    other_task: str | None  # what the file holds, if it is not object annotations
    encoding: Encoding


def read_document(path: Path) -> CocoDocument:
    """Decode a file. Raises `UnreadableFileError` if it is not JSON or not structured like COCO."""
    annotations = Annotations()
    try:
        with text.opened(path, MAX_JSON_BYTES) as file:
            rest = _take_pieces(file, "annotations", partial(_add_piece, annotations))
        encoding = encoding_of(rest.data)
        sections = _sections(path, rest, _as_utf8(rest.data, encoding))
        records = sections.annotations or []
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            annotations.add(
                decode_records(records[start : start + _RECORDS_AT_ONCE], CocoAnnotation)
            )
        images = decode_records(sections.images or [], CocoImage)
        categories = decode_records(sections.categories or [], CocoCategory)
    except RecursionError as error:
        raise text.UnreadableFileError(path, "cannot be read: it is nested too deeply") from error
    other_task = _other_task(annotations, records) if images else "no list of images"
    return CocoDocument(images, annotations, categories, other_task, encoding)


def _add_piece(annotations: Annotations, piece: bytes) -> bool:
    data = piece if piece.isascii() else _as_utf8(piece, encoding_of(piece))
    try:
        try:
            records = decode_list(data, CocoAnnotation)
        except msgspec.DecodeError:
            records = decode_list(_with_nulls(data), CocoAnnotation)
    except msgspec.DecodeError:
        return False
    annotations.add(records)
    return True


def _sections(path: Path, rest: _Rest, data: Buffer) -> _Sections:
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


def _take_pieces(file: BinaryIO, key: str, accept: Callable[[bytes], bool]) -> _Rest:
    """Pass the list under a top-level key to `accept` in pieces, and return what is left.

    The whole file is then never in memory, and is scanned once and not twice. Nothing here parses
    JSON: the boundary between two records is guessed, and `accept` confirms it by returning whether
    the piece was a valid list. When a guess fails, as it does at the end of the list, the remaining
    records are returned with the rest of the file.
    """
    head, start = _read_to_list(file, key)
    if not start:
        return _Rest(head)
    cut = re.compile(rb"\}(\s*,\s*)\{\s*" + re.escape(start["first_key"]))
    gap, gap_bytes, gap_lines = start.start("record"), 0, 0
    head, pending = head[:gap], bytes(head[gap:])
    while block := file.read(_BLOCK_BYTES):
        pending += block
        match = cut.search(pending, max(0, len(pending) - _BLOCK_BYTES // 2))
        if not match and len(pending) < _MAX_PIECE_BYTES:
            continue
        if not (match and accept(b"[%b]" % pending[: match.start(1)])):
            break
        gap_bytes += match.end(1)
        gap_lines += pending.count(b"\n", 0, match.end(1)) if b"\n" in pending else 0
        pending = pending[match.end(1) :]
    head += pending
    while block := file.read(_BLOCK_BYTES):
        head += block
    return _Rest(head, gap_bytes, gap_lines)


def _read_to_list(file: BinaryIO, key: str) -> tuple[bytearray, re.Match[bytes] | None]:
    """Read at least up to the list's first record, or the whole file if there is none."""
    opening = re.compile(rb'"%b"\s*:\s*\[\s*(?P<record>\{)\s*(?P<first_key>"\w+")' % key.encode())
    head, guesses = bytearray(), 0
    while block := file.read(_BLOCK_BYTES):
        head += block
        if guesses < _MAX_GUESSES:
            for match in opening.finditer(head, max(0, len(head) - len(block) - _OVERLAP_BYTES)):
                if _is_json(head[: match.start("record")].removeprefix(codecs.BOM_UTF8) + b"]}"):
                    return head, match
                if (guesses := guesses + 1) == _MAX_GUESSES:
                    break
    return head, None


def _is_json(data: bytearray) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True
