"""Splits a JSON, JSON Lines or CSV file into records, or only the start of one."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detsan.datasets import text
from detsan.datasets.formats.reading import spreadsheets
from detsan.datasets.formats.records.fields import IMAGE_KEYS, LIST_KEYS, boxes_key, is_image_name
from detsan.datasets.formats.records.objects import CLASS_KEYS, Fields, keyed
from detsan.datasets.splits import split_named
from detsan.datasets.text import InvalidRecordError

SUFFIXES = (".json", ".jsonl", ".ndjson", *spreadsheets.SUFFIXES)

_MAX_DEPTH = 2
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[][{}]')
_TWO_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_LITERAL_STARTS = ("[", "{", "(", "array(", "tensor(")
_NOTHING = ("nan", "none", "null", "na", "no_box")
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_FOUR_NUMBERS = re.compile(rf"{_NUMBER}(?:[ ,]+{_NUMBER}){{3}}")
_NUMPY_CALL = re.compile(r"\b(?:np\.\w+|array|tensor)\(|,\s*dtype=[\w.]+")
_SPACE_BETWEEN = re.compile(r"(?<=[\d.\]])\s+(?=[-\d.\[])|(?<=')\s+(?=')")
_FLATTENED = re.compile(r"(object|annotation)s?\.", re.IGNORECASE)  # by pandas' json_normalize
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?:\d{1,2}|\d{4,}))")  # 1,024 may be a thousand


class Entry(NamedTuple):
    line: int  # 0 in a JSON document
    record: Fields | InvalidRecordError


def read_entries(path: Path, content: str, *, is_head: bool = False) -> Iterator[Entry]:
    """Yield a file's records. A head may end anywhere. Raises `UnreadableFileError`."""
    suffix = path.suffix.lower()
    if suffix in spreadsheets.SUFFIXES:
        yield from _rows(path, content)
    elif _TWO_LINES.match(content) or (suffix != ".json" and not content.lstrip().startswith("[")):
        for line, written in text.numbered_lines(content):
            yield Entry(line, _parse_line(_closed(written) if is_head else written))
    else:
        document = text.parse_json(path, _closed(content) if is_head else content)
        yield from (Entry(0, _record(item)) for item in _items(document))


def _closed(head: str) -> str:
    """Cut the start of a JSON text after its last whole list or object, and close the rest."""
    closers, end, rest = "", 0, ""
    for token in _TOKEN.finditer(head):
        if token[0] in ("[", "{"):
            closers = ("]" if token[0] == "[" else "}") + closers
        elif token[0] in ("]", "}"):
            closers = closers[1:]
            end, rest = token.end(), closers
    return head[:end] + rest


def _items(document: Any, depth: int = 0) -> list[Any]:
    """Return the records of a list, of a mapping from image names, or of an object around such."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if any(map(is_image_name, document)):
        return [
            {"filename": name} | (value if isinstance(value, dict) else {"objects": value})
            for name, value in document.items()
        ]
    if _names_image(document):
        return [document]
    parts = {name: _items(part, depth + 1) for name, part in document.items() if depth < _MAX_DEPTH}
    parts = {name: items for name, items in parts.items() if items and _names_image(items[0])}
    labeled = [name for name, items in parts.items() if any(map(_holds_boxes, items))]
    return [
        {"split": name} | item if isinstance(item, dict) and split_named([name]) else item
        for name in labeled or list(parts)[:1]
        for item in parts[name]
    ]


def _names_image(item: Any) -> bool:
    return isinstance(item, dict) and any(map(is_image_name, item.values()))


def _holds_boxes(item: Any) -> bool:
    return isinstance(record := _record(item), dict) and boxes_key(record) is not None


def _record(item: Any) -> Fields | InvalidRecordError:
    if not isinstance(item, dict):
        return InvalidRecordError("not-an-object", "a record is not a JSON object")
    # A table that is saved as JSON keeps its cells as text.
    return {
        key: _parse_cell(key, value) if isinstance(value, str) and key in LIST_KEYS else value
        for key, value in keyed(item).items()
    }


def _parse_line(written: str) -> Fields | InvalidRecordError:
    try:
        return _record(json.loads(written))
    except (ValueError, RecursionError):
        return InvalidRecordError("not-json", f"{text.quoted(written)} is not valid JSON")


def _is_header(cells: list[str]) -> bool:
    keys = set(map(spreadsheets.column_key, cells)) - {""}
    return len(keys) > 1 and not keys.isdisjoint(IMAGE_KEYS)


def _rows(path: Path, content: str) -> Iterator[Entry]:
    if not (start := spreadsheets.find_start(content, _is_header)):
        return
    rows = spreadsheets.read_rows(path, content, start[0])
    header = next((cells for line, cells in rows if line == start[1]), [])
    keys = [spreadsheets.column_key(_FLATTENED.sub("", title)) for title in header]
    for line, cells in rows:
        if line <= start[1] or cells == header or (len(cells) == 1 and cells[0].startswith("#")):
            continue
        if len(cells) > len(header):
            message = f"a row has {len(cells)} cells, not {len(header)}"
            yield Entry(line, InvalidRecordError("value-count", message))
        else:
            values = [*map(_parse_cell, keys, cells), *[None] * (len(keys) - len(cells))]
            yield Entry(line, dict(zip(keys, values, strict=True)))


def _parse_cell(key: str, cell: str) -> Any:
    """Return the list or dict in a cell, or else its text."""
    if key in CLASS_KEYS and not cell.startswith(_LITERAL_STARTS):  # "None" may be a class
        return None if cell.lower() == "nan" else cell
    if cell.lower() in _NOTHING:
        return None
    if cell.startswith(_LITERAL_STARTS):
        return _parse_literal(cell)
    if _FOUR_NUMBERS.match(cell):  # "1 2 3 4;5 6 7 8"
        boxes = [part.replace(",", " ").split() for part in cell.split(";") if part.strip()]
        return boxes if len(boxes) > 1 else boxes[0]
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _parse_literal(cell: str) -> Any:
    """Parse JSON, or what Python or NumPy prints. Other text is returned as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    plain = _NUMPY_CALL.sub(lambda call: "(" if call[0].endswith("(") else "", cell)
    for written in (plain if "," in plain else _SPACE_BETWEEN.sub(",", plain), cell):
        errors = SyntaxError, ValueError, TypeError, RecursionError, MemoryError
        with suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about backslashes in the cell's strings
            return json.loads(json.dumps(ast.literal_eval(written)))  # tuples become lists
    return cell
