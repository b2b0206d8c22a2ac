"""Reads the rows of CSV files, and groups them by image."""

import re
from unicodedata import normalize

from detsan.datasets import spreadsheets, text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, as_posix, stem_of
from detsan.datasets.formats.csv.cells import Table, class_id
from detsan.datasets.formats.csv.columns import (
    CORNERS,
    RETINANET,
    Columns,
    find_untitled,
    from_header,
    starts_table,
)
from detsan.datasets.formats.drawn import Place, Sheet, build_dataset, parse_files, shapes
from detsan.datasets.formats.drawn.sheets import UNNAMED_CLASS
from detsan.datasets.registry import Rank, Reader, Source
from detsan.datasets.sniffing import find_by_head
from detsan.datasets.splits import split_named
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.findings import Finding

_CLASS_FILE = re.compile(r"_?class(es|_?(names|map|mapping|list|ids))?", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_NO_TABLE = (
    "is not a table of boxes. It needs the columns filename, class, xmin, ymin, xmax and ymax and "
    "no score, or else no header and rows of path, x1, y1, x2, y2 and class."
)


def find_annotations(listing: Listing) -> list[str]:
    return find_by_head(
        listing, spreadsheets.SUFFIXES, lambda head: spreadsheets.find_start(head, starts_table)
    )


def read_csv(source: Source) -> Dataset:
    listing, builder = source.listing, Builder(source.listing.root, source.every_version)
    classes = _read_classes(builder, listing, source.files)
    parser = _Parser(builder, listing, classes)
    sheets = parse_files(builder, "csv", source.files, parser.parse)
    _drop_total(classes, sheets)
    return build_dataset(builder, listing, "csv", Traits(class_ids=bool(classes)), sheets, classes)


class _Parser:
    def __init__(self, builder: Builder, listing: Listing, classes: dict[int, str]) -> None:
        self._builder, self._listing, self._classes = builder, listing, classes
        self._names = set(classes.values())

    def parse(self, file: str) -> list[Sheet]:
        path, content = self._builder.root / file, self._builder.read_text(file)
        if not (start := spreadsheets.find_start(content, starts_table)):
            raise text.UnreadableFileError(path, _NO_TABLE if content.strip() else "is empty")
        rows = spreadsheets.read_rows(path, content, start[0])
        header = next((cells for line, cells in rows if line == start[1]), [])
        columns = from_header(header) or RETINANET
        boxes = []
        for position, (line, cells) in enumerate(rows):
            is_title = line < start[1] and (columns is not RETINANET or len(cells) == 1)
            is_header = columns is not RETINANET and cells == header  # joined files repeat it
            if not (is_title or is_header or (len(cells) == 1 and cells[0].startswith("#"))):
                boxes.append((Place(position, line), cells))
        if columns is not RETINANET:
            columns |= self._untitled_columns(file, header, columns, [c for _, c in boxes])
        table = Table(columns, max(len(header), len(RETINANET)), start[0], boxes)
        if "split" in columns:
            self._report_unknown_splits(file, table)
        sheets: dict[tuple[str, str], Sheet] = {}
        for place, cells in boxes:
            self._add_row(sheets, table, cells, place)
        return list(sheets.values())

    def _report_unknown_splits(self, file: str, table: Table) -> None:
        lines = {table.row(cells)["split"]: place.line for place, cells in table.rows[::-1]}
        for name, line in lines.items():
            if name and not split_named([name]):
                self._builder.report(
                    "annotation-unread",
                    f"the split {text.quoted(name)} is not known, so its rows are in no split",
                    file,
                    line=line,
                    severity="warning",
                    why="If there is a training split, training does not use their images.",
                    help="Write train, val or test.",
                    evidence={"cause": "unknown-split"},
                )

    def _untitled_columns(
        self, file: str, header: list[str], columns: Columns, rows: list[list[str]]
    ) -> Columns:
        """Find the split and the class if the header has other titles for them."""
        split, classes = find_untitled(header, columns, rows)
        found = {} if split is None or "split" in columns else {"split": split}
        if "class" in columns or not classes:
            return found
        titles = " or ".join(text.quoted(header[n]) for n in classes)
        if len(classes) > 1:
            problem = f'has no column "class". Add one, or give that title to {titles}'
            raise text.UnreadableFileError(self._builder.root / file, problem)
        self._builder.report(
            "annotation-unread",
            f'no column is called "class", so the class is taken from {titles}',
            file,
            severity="warning",
            why="It is the only column whose values may be classes.",
            help='If that is right, rename it to "class". If not, remove it or add that column.',
        )
        return found | {"class": classes[0]}

    def _add_row(
        self, sheets: dict[tuple[str, str], Sheet], table: Table, cells: list[str], place: Place
    ) -> None:
        row = table.row(cells)
        image, split = self._image(row["file"]), split_named([row.get("split", "")]) or ""
        sheet = sheets.setdefault((image, split), Sheet(image, subset=split))
        with sheet.reading(place):
            if not image:
                message = f"the row {text.quoted(', '.join(cells))} names no image file"
                raise InvalidRecordError("missing-file_name", message)
            if len(cells) > table.width:
                message = f"a row has {len(cells)} cells, not {table.width}"
                raise InvalidRecordError("value-count", message)
            if row.get("width") and row.get("height"):
                sheet.declare_size(table.number(row, "height"), table.number(row, "width"))
            if any(row.get(name) for name in (*CORNERS, "class")):  # else it is background
                box = shapes.Shape(tuple(table.number(row, corner) for corner in CORNERS))
                self._add_box(sheet, row.get("class", UNNAMED_CLASS), box, place)

    def _add_box(self, sheet: Sheet, name: str, box: shapes.Shape, place: Place) -> None:
        if name not in self._names and (number := class_id(name)) is not None:
            name = self._classes.get(number, name)
        sheet.add(name, box, place)
        if self._names and sheet.objects[-1].name not in self._names:
            message = f"the class {text.quoted(sheet.objects.pop().name)} is not in the class list"
            advice = "Declare the class, or correct the object's class."
            sheet.lose(Finding("label-out-of-range", message, "error", help=advice), place)

    def _image(self, written: str) -> str:
        """Return the path with its suffix, which ids lack, or "" if it cannot be an image."""
        path = self._listing.with_image_suffix(as_posix(written))
        return path if re.search(r"\d|\.\w", path) else ""


def _read_classes(builder: Builder, listing: Listing, tables: list[str]) -> dict[int, str]:
    """Read RetinaNet's classes.csv, with a name and an id in each row."""
    for file in listing.with_suffix(*spreadsheets.SUFFIXES):
        is_named_so = _CLASS_FILE.fullmatch(stem_of(file)) and file not in tables
        if is_named_so and (classes := _parse_classes(builder, file)):
            return classes
    return {}


def _drop_total(classes: dict[int, str], sheets: dict[str, list[Sheet]]) -> None:
    """Remove a spreadsheet's last row of sums. On receipts, "total" is a class that has objects."""
    *others, last = classes or [0]
    if others and last == sum(others) and _TOTAL.fullmatch(name := classes[last]):
        objects = (o for of_file in sheets.values() for sheet in of_file for o in sheet.objects)
        if all(entry.name != name for entry in objects):
            del classes[last]


def _parse_classes(builder: Builder, file: str) -> dict[int, str]:
    def fits(cells: list[str]) -> bool:
        return len(cells) >= 2 and not any(cells[2:]) and class_id(cells[1]) is not None

    path, content = builder.root / file, builder.read_text(file)
    if not (start := spreadsheets.find_start(content, fits)):
        return {}
    classes: dict[int, str] = {}
    for line, cells in spreadsheets.read_rows(path, content, start[0]):
        if fits(cells) and (number := class_id(cells[1])) is not None:
            name = normalize("NFC", cells[0])
            if classes.setdefault(number, name) != name:
                raise text.UnreadableFileError(path, f"gives two classes the id {number}", line)
    return classes


READER = Reader("CSV", Rank.ORIGINAL, find_annotations, read_csv, spreadsheets.SUFFIXES)
