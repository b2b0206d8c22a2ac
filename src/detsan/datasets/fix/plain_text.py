"""Normalizes a text file for ordinary loaders: UTF-8, no BOM, and standard line endings.

A file whose encoding is only a guess keeps that encoding: its bytes then stay the same even if the
guess is wrong.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

import yaml

from detsan.decoding import UTF8, encoding_of
from detsan.errors import DetsanError

_DECLARED_ENCODING = re.compile(r"""\A(\s*<\?xml[^>]*encoding=["'])(?!utf-?8["'])[\w-]+""", re.I)
_EAST_ASIAN = re.compile(r"""\s*<\?xml[^>]*encoding=["'](gb|big5|shift|euc|cp9)""", re.I)
_BARE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_BOM = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class PlainText:
    file: str
    text: str
    problem: str | None  # how the file's bytes differ from this text, if they do
    codec: str  # in which to save it
    is_lossy: bool  # whether decoding lost bytes, so that only its ASCII can be trusted

    @property
    def action(self) -> str:
        """Describe what saving the file does about `problem`."""
        return "save a file as plain UTF-8" if self.codec == UTF8.name else "clean a file's text"

    def encode(self, edited: str) -> bytes:
        """Return the bytes of the edited file. Raises `DetsanError` if characters would be lost."""
        if edited.isascii() or not self.is_lossy:
            with suppress(UnicodeEncodeError):
                return edited.encode(self.codec)
        raise DetsanError(
            f"{self.file} is not valid UTF-8, and cannot be edited without changing other "
            "characters in it. Save it as UTF-8, and run the command again"
        )


def read_as_plain_text(file: str, data: bytes, *, for_darknet: bool) -> PlainText:
    """Decode and normalize a file, keeping its line numbers. CRLF is kept, except for Darknet."""
    encoding = encoding_of(data)
    text, suffix = encoding.decode(data), file.rpartition(".")[2].lower()
    codec = encoding.name if encoding.is_guess else UTF8.name
    problem = None if encoding.name == codec else f"it is in {encoding}"
    if encoding.is_guess:  # some code pages have two codes for one character
        is_lossy = text.encode(codec, "replace") != data
    else:
        is_lossy = text.count(_UNDECODED) > data.count(_UNDECODED.encode())
    if suffix == "json":
        return PlainText(file, text.removeprefix(_BOM), problem, codec, is_lossy)
    normalized = _BARE_CARRIAGE_RETURN.sub("\n", text.replace(_BOM, "").rstrip(_DOS_END_OF_FILE))
    if for_darknet:
        normalized = normalized.replace("\r\n", "\n")
    if normalized != text:
        problem = problem or "it has line endings or markers from another system"
    is_yaml = suffix in ("yaml", "yml")
    if is_yaml and (spaced := _with_plain_spaces(normalized, encoding.is_guess)) != normalized:
        problem = problem or "it has tabs or no-break spaces, which YAML does not allow"
        normalized = spaced
    # A few East Asian characters can be valid UTF-8 by chance, so that declaration may be right.
    may_be_right = encoding == UTF8 and (data.isascii() or _EAST_ASIAN.match(text))
    if suffix == "xml" and not (encoding.is_guess or may_be_right):
        declared = _DECLARED_ENCODING.sub(r"\1utf-8", normalized)
        if declared != normalized:
            problem = problem or "it declares an encoding that it does not have"
            normalized = declared
    return PlainText(file, normalized, problem, codec, is_lossy)


def _with_plain_spaces(text: str, is_guess: bool) -> str:
    spaced = text.expandtabs(2)
    if not is_guess:  # in another code page, the same byte is part of a letter
        spaced = spaced.replace("\N{NO-BREAK SPACE}", " ")
    return text if spaced == text or _settings(spaced) == _settings(text) else spaced


def _settings(text: str) -> list[str] | None:
    """Return the parser's events, which expand no aliases, or None for invalid YAML."""
    try:
        return list(map(repr, yaml.parse(text, yaml.BaseLoader)))
    except yaml.YAMLError:
        return None
