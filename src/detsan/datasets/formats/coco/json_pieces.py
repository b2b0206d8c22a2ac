"""Reads the one long list in a JSON file in pieces, so the whole file is never in memory.

Nothing here parses JSON. The boundary between two records is guessed, and the decoder confirms it:
a piece that starts at a record and is a valid list must also end at a record. When a guess fails,
as it does at the end of the list, the remaining records are returned with the rest of the file.
"""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

_BLOCK_BYTES = 1 << 18  # small enough to stay in the CPU cache
_MAX_PIECE_BYTES = 1 << 24
_MAX_GUESSES = 3  # for the start of the list; nested objects may use the same key
_OVERLAP_BYTES = 256


@dataclass(frozen=True)
class Rest:
    """The file without the records that were removed. It is valid JSON if the file is."""

    data: bytearray
    gap_bytes: int = 0  # the size of the removed records
    gap_lines: int = 0


def take_pieces(file: BinaryIO, key: str, accept: Callable[[bytes], bool]) -> Rest:
    """Pass the list under a top-level key to `accept` in pieces, and return what is left.

    `accept` returns whether the piece was valid JSON.
    """
    head, start = _read_to_list(file, key)
    if not start:
        return Rest(head)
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
    return Rest(head, gap_bytes, gap_lines)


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
