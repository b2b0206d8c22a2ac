"""Reads the numbers in a table's cells, as spreadsheets and pandas write them."""

import re
from dataclasses import dataclass
from functools import cached_property

from detsan.datasets.formats.csv.columns import CORNERS, Columns
from detsan.datasets.formats.drawn import Place, shapes
from detsan.datasets.text import InvalidRecordError

_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THOUSANDS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d?\.\d{3}")
_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.0+)?|\d(\.\d+)?[eE]\+?0?\d")


@dataclass(frozen=True)
class Table:
    """The rows of one file, without its header and titles."""

    columns: Columns
    width: int  # in cells
    separator: str
    rows: list[tuple[Place, list[str]]]

    def row(self, cells: list[str]) -> dict[str, str]:
        return {name: cells[n] if n < len(cells) else "" for name, n in self.columns.items()}

    def number(self, row: dict[str, str], name: str) -> float:
        """Read a length. Raises `InvalidRecordError`, also if it is ambiguous."""
        written = row[name]
        is_grouped = _THOUSANDS_POINT.fullmatch(written) and self._points_may_group
        if is_grouped or _THOUSANDS_COMMA.fullmatch(written):
            mark, advice = ("point", "no mark") if is_grouped else ("comma", "a point, or no mark")
            message = f"{name} is {written!r}, where the {mark} may mark decimals or thousands"
            raise InvalidRecordError("decimal-comma", f"{message}; use {advice}")
        is_decimal = _DECIMAL_COMMA.fullmatch(written)
        return shapes.number(written.replace(",", ".") if is_decimal else written, name)

    @cached_property
    def _points_may_group(self) -> bool:
        """Whether 1.200 may be 1200: the style is European, with no certain decimal point."""
        corners = {self.row(cells)[name] for _, cells in self.rows for name in CORNERS} - {""}
        others = [cell for cell in corners if not _THOUSANDS_POINT.fullmatch(cell)]
        is_european = self.separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, others))
        return is_european and bool(others) and not any("." in cell for cell in others)


def class_id(cell: str) -> int | None:
    """Return the id in a cell, or None for a name. A column with gaps is often saved as floats."""
    return int(float(cell)) if _WHOLE_NUMBER.fullmatch(cell) and float(cell).is_integer() else None
