"""Normalises a text file for ordinary loaders: UTF-8, no BOM, and standard line endings."""

import re
from dataclasses import dataclass

import yaml

from detsan.datasets.text import decode, unusual_encoding

_DECLARED_ENCODING = re.compile(r"""\A(\s*<\?xml[^>]*encoding=["'])(?!utf-?8["'])[\w-]+""", re.I)
_BARE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")
_BOM = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class PlainText:
    text: str
    problem: str | None  # how the file's bytes differ from this text, if they do


def read_as_plain_text(file: str, data: bytes, *, for_darknet: bool) -> PlainText:
    """Decode and normalise a file, keeping its line numbers. CRLF is kept, except for Darknet."""
    text, suffix = decode(data), file.rpartition(".")[2].lower()
    problem = (encoding := unusual_encoding(data)) and f"it is in {encoding}"
    if suffix == "json":
        return PlainText(text.removeprefix(_BOM), problem)
    normalised = _BARE_CARRIAGE_RETURN.sub("\n", text.replace(_BOM, "").rstrip(_DOS_END_OF_FILE))
    if for_darknet:
        normalised = normalised.replace("\r\n", "\n")
    if normalised != text:
        problem = problem or "it has line endings or markers from another system"
    if suffix in ("yaml", "yml") and (spaced := _with_plain_spaces(normalised)) != normalised:
        problem = problem or "it has tabs or no-break spaces, which YAML does not allow"
        normalised = spaced
    if suffix == "xml" and not (problem is None and data.isascii()):
        declared = _DECLARED_ENCODING.sub(r"\1utf-8", normalised)
        if declared != normalised:
            problem = problem or "it declares an encoding that it does not have"
            normalised = declared
    return PlainText(normalised, problem)


def _with_plain_spaces(text: str) -> str:
    spaced = text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " ")
    return text if spaced == text or _settings(spaced) == _settings(text) else spaced


def _settings(text: str) -> list[str] | None:
    """Return the parser's events, which expand no aliases, or None for invalid YAML."""
    try:
        return list(map(repr, yaml.parse(text, yaml.BaseLoader)))
    except yaml.YAMLError:
        return None
