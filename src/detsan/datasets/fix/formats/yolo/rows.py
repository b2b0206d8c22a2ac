"""Rewrites one row of a YOLO label file, and corrects malformed rows whose meaning is clear."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

_WORD = re.compile(r"\S+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2},\d{3}(?!\d)")
DIGITS = 6


def words_of(row: str) -> list[str]:
    return row.partition("#")[0].split()


def format_number(value: float) -> str:
    """Format a number. Use one extra digit if needed, for a centre between two corners."""
    return f"{value + 0.0:.{DIGITS + 1}f}".removesuffix("0")


def with_words(row: str, words: Mapping[int, str]) -> str:
    """Replace some words of a row, keeping its spacing and comment."""
    places = count()
    return _WORD.sub(lambda word: words.get(next(places), word[0]), row)


def with_numbers(row: str, numbers: Iterable[str]) -> str:
    """Replace a row's numbers, keeping its class and comment."""
    content, mark, comment = row.partition("#")
    return " ".join([content.split()[0], *numbers, *([mark + comment] if mark else [])])


def corrected_row(row: str, classes: Mapping[str, int]) -> tuple[str, str] | None:
    """Return the action and corrected text for an unreadable row, or None if it is ambiguous."""
    content, mark, comment = row.partition("#")
    for action, corrected in _corrections(content.strip(), classes):
        if corrected != content.strip() and _is_row(corrected.split()):
            return action, f"{corrected} {mark}{comment}".rstrip()
    return None


def _corrections(content: str, classes: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    if "." not in content and not _THOUSANDS.search(content):
        yield "correct decimal commas", re.sub(r"(?<=\d),(?=\d)", ".", content)
    separator = ";" if ";" in content else ","
    fields = [field.strip() for field in content.rstrip(separator).split(separator)]
    # With no decimal point, 0,0,5,0,5,0,2,0,2 could be a box or a polygon.
    certain = separator == ";" or "." in content or len(fields) == 5
    if certain and not any(" " in field for field in fields):
        yield "separate values with spaces", " ".join(fields).replace(",", ".")
    name, *numbers = content.rsplit(maxsplit=4)
    if name in classes:
        yield "replace a class name with its number", " ".join([str(classes[name]), *numbers])


def _is_row(words: list[str]) -> bool:
    shaped = len(words) >= 5 and len(words) % 2 == 1
    return shaped and all(map(_NUMBER.fullmatch, words)) and float(words[0]).is_integer()
