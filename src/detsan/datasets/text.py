"""Reading text files in whichever encoding and line ending they were saved with."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from detsan.errors import DetsanError

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", re.I)
_ONE_BYTE = re.compile(rb"iso-8859|latin|windows-125|cp125", re.I)
_DOS_END_OF_FILE = "\x1a"
HEAD_BYTES = 65536


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte order mark or by the zero half of a first ASCII character."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    return None


def decode(data: bytes) -> str:
    if encoding := wide_encoding(data):
        return data.decode(encoding, errors="replace")
    encodings = ["utf-8-sig"]
    if declared := _DECLARED_ENCODING.match(data):
        # Any bytes pass for a one-byte encoding, so a stale declaration of one must not come first.
        encodings.insert(1 if _ONE_BYTE.match(declared[1]) else 0, declared[1].decode())
    for encoding in encodings:
        with suppress(UnicodeError, LookupError):
            return data.decode(encoding)
    return data.decode("cp1252", errors="replace")


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise DetsanError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path, limit: int = -1) -> str:
    """The file's text, with "\\n" for every line ending. Joined files hold marks in the middle."""
    text = decode(read_bytes(path, limit)).replace("\ufeff", "").rstrip(_DOS_END_OF_FILE)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_head(path: Path) -> str:
    """Enough of a file to tell its kind; nothing if it cannot be read."""
    try:
        return read_text(path, HEAD_BYTES)
    except DetsanError:
        return ""


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The stripped lines with their numbers from 1, without blank ones and comments."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def quoted(text: str, limit: int = 60) -> str:
    """A piece of a file, short enough for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
