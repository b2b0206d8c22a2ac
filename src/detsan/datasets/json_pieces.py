"""Reading a JSON file's one long list in pieces, so that the file is never held whole.

Nothing here parses JSON. A cut between two records is guessed, and the decoder proves it: a piece
that starts at a record and is a valid list must end at one too. Whatever is left when a guess
fails, as one does at the end of the list, is handed back with the rest of the file.
"""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

_BLOCK_BYTES = 1 << 18  # few enough to stay in the processor's cache
_MAX_PIECE_BYTES = 1 << 24
_MAX_GUESSES = 3  # at where the list starts; the same key may be used further in
_OVERLAP_BYTES = 256


@dataclass(frozen=True)
class Rest:
    """A file without the records that were taken, which is JSON if the file is."""

    data: bytearray
    gap_bytes: int = 0  # that they took up
    gap_lines: int = 0


def take_pieces(file: BinaryIO, key: str, take: Callable[[bytes], bool]) -> Rest:
    """Offer the list under a top-level key to `take`, which says if each piece was JSON."""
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
        if not (match and take(b"[%b]" % pending[: match.start(1)])):
            break
        gap_bytes += match.end(1)
        gap_lines += pending.count(b"\n", 0, match.end(1)) if b"\n" in pending else 0
        pending = pending[match.end(1) :]
    head += pending
    while block := file.read(_BLOCK_BYTES):
        head += block
    return Rest(head, gap_bytes, gap_lines)


def _read_to_list(file: BinaryIO, key: str) -> tuple[bytearray, re.Match[bytes] | None]:
    """The file as far as the list's first record or further; all of it if that is not found."""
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
