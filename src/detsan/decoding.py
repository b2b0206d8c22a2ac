"""Turns bytes into text. This is the only place that decides a file's encoding."""

import re
from typing import NamedTuple

# With all of chardet's encodings, short files are often read in a rare one. cp1250 is left out
# because chardet prefers it for any file that is mostly markup.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "iso8859-1", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("gb18030", "big5", "cp932", "shift_jis", "cp949", "euc-kr"),
)
# chardet follows a declaration only if it may choose that encoding.
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")


class Encoding(NamedTuple):
    name: str  # of a Python codec
    is_guess: bool = False  # a code page that the file does not declare

    def __str__(self) -> str:
        return "UTF-8 with a byte order mark" if self.name == "utf-8-sig" else self.name.upper()

    def decode(self, data: bytes | bytearray) -> str:
        return data.decode(self.name, errors="replace")


UTF8 = Encoding("utf-8")


def encoding_of(data: bytes | bytearray) -> Encoding:
    """Detect the encoding from all of the bytes. ASCII and binary data count as UTF-8."""
    import chardet  # slow to import and to start, and many processes read no text
    from chardet.registry import lookup_encoding

    declared = (match := _DECLARED.match(data)) and lookup_encoding(match[1].decode())
    candidates = (*_ENCODINGS, declared) if declared else _ENCODINGS
    found = chardet.detect(
        data, include_encodings=candidates, max_bytes=len(data) + 1, compat_names=False
    )
    name = found["encoding"] or UTF8.name
    if name.startswith("utf"):
        return Encoding(name)
    return UTF8 if data.isascii() else Encoding(name, found["mime_type"] == "text/plain")


def decode(data: bytes | bytearray) -> str:
    """Return the text, without a byte order mark at its start."""
    return encoding_of(data).decode(data)
