"""A log's bytes as the lines that its processes wrote, without what was wrapped round them."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

_LONGEST = 65_536  # a longer line is read in pieces, so that memory stays bounded
_GZIP = b"\x1f\x8b"
_COLOURS = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]|\x00")
_BEFORE_RANK = re.compile(r"(?<=.)(?=\[rank\d{1,6}\]:)")
_PREFIX = re.compile(
    r"""
      \[(?:rank|default)(?P<torch>\d{1,6})\]:
    | \[(?:[\w.@-]{1,80},){1,2}(?P<mpi>\d{1,6})\]<std(?:err|out)>:
    | \[(?P<horovod>\d{1,6})\]<std(?:err|out)>:
    | (?P<slurm>\d{1,6}):(?=\s|$)
    | \(\w{1,80}\ pid=\d{1,9}[^)]{0,80}\)       # Ray
    | \d{4}-\d\d-\d\dT[\d:.]{8,20}Z\s           # CI, kubectl
    | [\w.-]{1,80}[-_]\d{1,3}\ {1,40}\|         # docker compose
    | >                                         # a quotation
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    source: str
    number: int
    text: str
    rank: int | None = None


def read_lines(stream: IO[bytes], source: str) -> Iterator[Line]:
    """Each redraw of a progress bar is a line, but only a line feed counts in the numbers."""
    number = 1
    with _decoded(stream) as text:
        while raw := text.readline(_LONGEST):
            for piece in _pieces(raw.strip()):
                content, rank = _unwrapped(piece)
                if content:
                    yield Line(source, number, content, rank)
            number += raw.endswith("\n")


def _decoded(stream: IO[bytes]) -> io.TextIOWrapper:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    start = buffered.peek(2)[:2]
    if start == _GZIP:
        return _decoded(gzip.GzipFile(fileobj=buffered))  # type: ignore[arg-type]
    is_wide = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(buffered, "utf-16" if is_wide else "utf-8-sig", "replace", newline="")


def _pieces(raw: str) -> list[str]:
    if raw.startswith('"') and raw.endswith(('"', '",')):  # a saved notebook holds JSON strings
        try:
            return str(json.loads(raw.rstrip(","))).splitlines()
        except ValueError:
            return [raw]
    # Processes that share a terminal write into each other's unfinished lines.
    return _BEFORE_RANK.split(raw) if raw.find("[rank", 1) > 0 else [raw]


def _unwrapped(piece: str) -> tuple[str, int | None]:
    text, rank = _COLOURS.sub("", piece).replace("\N{NO-BREAK SPACE}", " ").strip(), None
    for _ in range(4):  # launchers nest, and the innermost knows the rank best
        prefix = _PREFIX.match(text)
        if not prefix:
            break
        if prefix.lastgroup:
            rank = int(prefix[prefix.lastgroup])
        text = text[prefix.end() :].lstrip()
    return text, rank
