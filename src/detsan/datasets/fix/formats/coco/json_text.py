"""Locates records in JSON text, so that one can be edited without changing any other byte.

The standard decoder does the parsing: it accepts Python's NaN, and reports where a value ends.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from detsan.datasets.fix.edits import Edit, Splice

_decode = json.JSONDecoder(strict=False).raw_decode
_BETWEEN = re.compile(r"[\s,:]*")


@dataclass(frozen=True, slots=True)
class Item:
    """One item of a list. Only its ids are kept, as a file may hold a million polygons."""

    position: int
    start: int
    end: int
    id: Any = None
    image_id: Any = None


@dataclass(frozen=True, slots=True)
class _Member:
    start: int  # of its key
    value_start: int
    end: int


class JsonText:
    """A JSON object and the items of its lists. The text must be valid JSON."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self._text = file, text
        self._lists: dict[str, list[Item]] = {}
        self._keys: set[str] = set()
        offset = self._next(text.find("{") + 1)
        while text[offset : offset + 1] == '"':
            key, offset = _decode(text, offset)
            self._keys.add(key)
            offset = self._next(offset)
            end = self._read_list(key, offset) if text[offset] == "[" else _decode(text, offset)[1]
            offset = self._next(end)

    def items(self, key: str) -> list[Item]:
        return self._lists.get(key, [])

    def fields(self, item: Item) -> dict[str, Any]:
        value = _decode(self._text, item.start)[0]
        return value if isinstance(value, dict) else {}

    def add_section(self, key: str, value: Any) -> list[Edit]:
        """Put a key first in the top object, unless it already has that key."""
        start, written = self._text.find("{") + 1, json.dumps({key: value})[1:-1]
        return [] if key in self._keys else [Splice(self.file, start, start, f"{written},")]

    def delete(self, item: Item) -> Splice:
        return Splice(self.file, item.start, item.end, item=True)

    def update(self, item: Item, values: Mapping[str, Any]) -> list[Edit]:
        """Set fields of a record, keeping its spacing. New fields go last."""
        members = dict(self._members(item))
        if not members:
            return []
        first, last = next(iter(members.values())), max(members.values(), key=lambda m: m.end)
        spaced = self._text[first.value_start - 1].isspace()
        separators = (", ", ": ") if spaced else (",", ":")
        indent = self._text[item.start + 1 : first.start] or " " * spaced
        edits: list[Edit] = []
        added = ""
        for key, value in values.items():
            written = json.dumps(value, separators=separators, ensure_ascii=self._text.isascii())
            if not (member := members.get(key)):
                added += f',{indent}"{key}"{separators[1]}{written}'
            elif _decode(self._text, member.value_start)[0] != value:
                head = self._text[member.start : member.value_start]
                edits.append(Splice(self.file, member.start, member.end, head + written))
        return [*edits, Splice(self.file, last.end, last.end, added)] if added else edits

    def _next(self, offset: int) -> int:
        between = _BETWEEN.match(self._text, offset)
        assert between is not None
        return between.end()

    def _read_list(self, key: str, start: int) -> int:
        items = self._lists[key] = []
        offset = self._next(start + 1)
        while self._text[offset] != "]":
            value, end = _decode(self._text, offset)
            ids = (value.get("id"), value.get("image_id")) if isinstance(value, dict) else ()
            items.append(Item(len(items), offset, end, *ids))
            offset = self._next(end)
        return offset + 1

    def _members(self, item: Item) -> Iterator[tuple[str, _Member]]:
        offset = self._next(item.start + 1)
        while self._text[item.start] == "{" and self._text[offset] == '"':
            key, after_key = _decode(self._text, offset)
            value_start = self._next(after_key)
            end = _decode(self._text, value_start)[1]
            yield key, _Member(offset, value_start, end)
            offset = self._next(end)
