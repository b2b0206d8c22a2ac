"""Reads text files in any common encoding, with any line ending."""

import json
import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from detsan.datasets.limits import MAX_JSON_BYTES, MAX_TEXT_BYTES, MEBIBYTE
from detsan.decoding import decode
from detsan.errors import DetsanError
from detsan.findings import Finding, Location

_DOS_END_OF_FILE = "\x1a"
HEAD_BYTES = 65536


class InvalidRecordError(ValueError):
    """One line or record cannot be read. `cause` is a fixed name for the kind of error."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause, self.message = cause, message

    def __str__(self) -> str:
        return self.message


class UnreadableFileError(DetsanError):
    """A whole file cannot be read.

    `problem` is the text after the file's name in the message, such as "is empty". `cause` is a
    fixed name for the kind of error.
    """

    def __init__(
        self, path: Path, problem: str, line: int | None = None, cause: str = "unreadable-file"
    ) -> None:
        super().__init__(path, problem, line, cause)
        self.path, self.problem, self.line, self.cause = path, problem, line, cause

    def __str__(self) -> str:
        return f"{self.path}{f':{self.line}' if self.line else ''} {self.problem}"

    def finding(self) -> Finding:
        return Finding(
            "annotation-syntax",
            f"{self.path.name} {self.problem}",
            location=Location(str(self.path), self.line),
            why="Nothing in this file is used or checked.",
            help="Fix the file, or export it again.",
            evidence={"cause": self.cause},
        )


class InvalidSyntaxError(UnreadableFileError):
    """Invalid JSON, XML or CSV: a problem in the data, unlike a path to the wrong kind of file."""

    format = "coco"  # of the dataset, for the report


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    with opened(path, max_bytes) as file:
        return file.read()


def with_plain_lines(text: str) -> str:
    """Return text with "\\n" line endings and no BOM. Joined files have BOMs in the middle."""
    text = text.replace("\ufeff", "").rstrip(_DOS_END_OF_FILE)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return with_plain_lines(decode(read_bytes(path, max_bytes)))


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path, MAX_JSON_BYTES))


def parse_json(path: Path, content: str) -> Any:
    """Parse the text of a JSON file. NaN and Infinity are accepted, since Python writes them."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno:,}"
        raise InvalidSyntaxError(path, problem, error.lineno) from error
    except (RecursionError, ValueError) as error:  # the second is for an endless number
        raise UnreadableFileError(path, f"cannot be read: {error}") from error


def read_head(path: Path) -> str:
    """Read enough of a file to detect its kind. Return "" if it cannot be read."""
    try:
        with opened(path, None) as file:
            head = file.read(HEAD_BYTES)
    except UnreadableFileError:
        return ""
    return with_plain_lines(decode(head))


@contextmanager
def opened(path: Path, max_bytes: int | None) -> Iterator[BinaryIO]:
    """Open a file of at most `max_bytes`. Any failure becomes `UnreadableFileError`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # a link to a pipe or a device would never end
            raise UnreadableFileError(path, "is not a regular file", cause="not-a-file")
        if max_bytes is not None and status.st_size > max_bytes:
            size, limit = -(-status.st_size // MEBIBYTE), max_bytes // MEBIBYTE
            problem = f"has {size:,} MiB, and the limit is {limit:,} MiB"
            raise UnreadableFileError(path, problem, cause="file-too-large")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise UnreadableFileError(path, f"cannot be read: {error.strerror}") from error


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return the stripped lines, numbered from 1, without blank lines and comments."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def normalize_class_name(name: str) -> str:
    """Normalize a class name: ignore case, invisible characters, a final period, and spaces."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\0-\x1f\u200b\ufeff]+|(?<=\w)-(?=\w)|(?<=\w)[.,;]\s*$", "", folded)


def match_class_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the index in `known` of each name, or None.

    A name that has no exact match is compared loosely, with those that no other name has taken.
    """
    if list(names) == list(known):  # even if a name is repeated
        return list(range(len(names)))
    exact = {name: index for index, name in enumerate(known)}
    free = {normalize_class_name(name): n for name, n in exact.items() if name not in names}
    matches = {
        name: exact[name] if name in exact else free.pop(normalize_class_name(name), None)
        for name in dict.fromkeys(names)
    }
    return [matches[name] for name in names]


def quoted(text: str, limit: int = 60) -> str:
    """Quote text from a file, shortened to fit in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def names_background(class_name: str) -> bool:
    return bool(re.fullmatch(r"[\W_]*(background|bg)[\W_]*", class_name, re.IGNORECASE))
