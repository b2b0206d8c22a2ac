"""Reads tables with a row per box: Roboflow's and TensorFlow's CSV, RetinaNet's, Open Images'."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from unicodedata import normalize

from detsan.datasets import text
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, stem_of
from detsan.datasets.formats.csv import open_images
from detsan.datasets.formats.reading import shapes, spreadsheets
from detsan.datasets.formats.reading.builder import Builder, Rank, Reader, ReadRequest
from detsan.datasets.formats.reading.pairing import find_by_head
from detsan.datasets.formats.reading.parsed_images import (
    UNNAMED_CLASS,
    ParsedImage,
    Place,
    all_objects,
    build_dataset,
)
from detsan.datasets.formats.reading.reviews import is_named_as_results, is_review
from detsan.datasets.formats.reading.split_lists import report_unknown_split
from detsan.datasets.formats.reading.spreadsheets import class_id, column_key, is_ticked
from detsan.datasets.splits import SPLIT_OF_WORD, split_named
from detsan.datasets.table import Dataset, Traits
from detsan.datasets.text import InvalidRecordError
from detsan.findings import Finding

_Columns = dict[str, int]

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_RETINANET: _Columns = {name: n for n, name in enumerate(("file", *_CORNERS, "class"))}

_TITLES = {  # best first
    "file": "filename filepath imagepath imgpath imagename imgname imagefile path file image img "
    "imageid frame",
    "class": "class classname label labelname category categoryname classes labels cls classlabel "
    "objectclass objectname species name classid categoryid labelid",
    "xmin": "xmin x1 left xtl",
    "ymin": "ymin y1 top ytl",
    "xmax": "xmax x2 right xbr",
    "ymax": "ymax y2 bottom ybr",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "split": "split subset",
    "crowd": "isgroupof",
    "score": "score",
    "x3": "x3",
}
_NO_CLASS = re.compile(  # titles of the other columns that such tables often have
    r"(unnamed\d*|(row|box|bbox|object|annotation|track|instance)?(id|index|idx)|(box|bbox)?"
    r"(area|width|height|w|h)|depth|channels|conf(idence)?|(is)?(truncated|occluded|difficult|crowd)"
    r"|pose|folder|source|annotator|author|comments?|notes?|date|time(stamp)?|url|fold)"
)
_NO_OBJECT = re.compile(r"no(ne|thing|finding|object)s?|neg(ative)?|background|empty")
_MIN_ROWS_OF_IDS = 20  # with fewer rows, each may have a class of its own
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_NUMBER_OR_NOTHING = re.compile(r"[-+\d.,eE\s]*")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THOUSANDS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d?\.\d{3}")
_CLASS_FILE = re.compile(r"_?class(es|_?(names|map|mapping|list|ids))?", re.IGNORECASE)
_SIZES = re.compile(r"(b?box)?w(idth)?,(b?box)?h(eight)?")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_NO_TABLE = (
    "is not a table of boxes. It needs the columns filename, class, xmin, ymin, xmax and ymax and "
    "no score, or else no header and rows of path, x1, y1, x2, y2 and class."
)


def _from_header(cells: list[str]) -> _Columns | None:
    keys = list(map(column_key, cells))
    columns = {
        name: keys.index(found[0])
        for name, titles in _TITLES.items()
        if (found := [title for title in titles.split() if title in keys])
    }
    # With a third point, x1 to y2 are not a box.
    return columns if {"file", *_CORNERS} <= columns.keys() and "x3" not in columns else None


def _find_untitled(
    header: list[str], columns: _Columns, rows: Sequence[list[str]]
) -> tuple[int | None, list[int]]:
    """Judge the columns of unknown titles by their values.

    Return the one that names splits, and those that may hold the class.
    """
    known = {title for titles in _TITLES.values() for title in titles.split()}
    split, constant, varying = None, list[int](), list[int]()
    for n, key in enumerate(map(column_key, header)):
        values = [cells[n] for cells in rows if n < len(cells) and cells[n]]
        distinct = set(values)
        if not values or key in known or n in columns.values():
            continue
        if {value.lower() for value in distinct} <= SPLIT_OF_WORD.keys():
            split = n
        elif _may_be_classes(key, distinct, len(values)):
            (varying if len(distinct) > 1 else constant).append(n)
    return split, varying or constant


def _may_be_classes(key: str, distinct: set[str], count: int) -> bool:
    """Return whether a column holds names or whole numbers, and has no other known meaning."""
    if _NO_CLASS.fullmatch(key) or len(distinct) == count >= _MIN_ROWS_OF_IDS:
        return False
    if not any(map(_NUMBER_OR_NOTHING.fullmatch, distinct)):
        return not any(value.lower().endswith(IMAGE_SUFFIXES) for value in distinct)
    return bool(key) and not any(map(_FRACTION.fullmatch, distinct))  # pandas' index has no title


def _is_retinanet_row(cells: list[str]) -> bool:
    """Return whether these are a path, four corners and a class. The last five may be empty."""
    return (
        len(cells) >= len(_RETINANET)
        and not any(cells[len(_RETINANET) :])
        and cells[0].lower().endswith(IMAGE_SUFFIXES)
        and all(map(_NUMBER_OR_NOTHING.fullmatch, cells[1:5]))
    )


def _is_background(row: dict[str, str]) -> bool:
    """Return whether a row says that its image has no objects."""
    if name := row.get("class"):
        is_nothing = bool(_NO_OBJECT.fullmatch(column_key(name)))
        return is_nothing and not any(row[corner].strip("0.") for corner in _CORNERS)
    return not any(row[corner] for corner in _CORNERS)


def _starts_table(cells: list[str]) -> bool:
    """Return whether this row starts ground truth. A table with scores holds predictions."""
    columns = _from_header(cells)
    return "score" not in columns if columns else _is_retinanet_row(cells)


def _titles_sizes(cells: list[str]) -> bool:
    """Return whether a header has a width and a height where RetinaNet's rows have x2 and y2."""
    return not _from_header(cells) and bool(_SIZES.fullmatch(",".join(map(column_key, cells[3:5]))))


def _find_table(content: str) -> tuple[str, int] | None:
    start = spreadsheets.find_start(content, _starts_table)
    return None if start and spreadsheets.find_start(content, _titles_sizes) else start


@dataclass(frozen=True)
class _Table:
    """The rows of one file, without its header and titles."""

    columns: _Columns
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
        corners = {self.row(cells)[name] for _, cells in self.rows for name in _CORNERS} - {""}
        others = [cell for cell in corners if not _THOUSANDS_POINT.fullmatch(cell)]
        is_european = self.separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, others))
        return is_european and bool(others) and not any("." in cell for cell in others)


def find_annotations(listing: Listing) -> list[str]:
    def fits(head: str) -> object:
        return not is_review(head) and _find_table(head)

    found = find_by_head(listing, spreadsheets.SUFFIXES, fits)
    return [file for file in found if not is_named_as_results(file)] or found


def read_csv(request: ReadRequest) -> Dataset:
    listing, builder = request.listing, Builder(request.listing.root, request.every_version)
    heads = (text.read_head(listing.root / file) for file in request.files)
    if any(map(open_images.is_table, heads)):
        return _read_open_images(builder, request)
    classes = _read_classes(builder, listing, request.files)
    parser = _Parser(builder, listing, classes)
    parsed_images = builder.parse_files("csv", request.files, parser.parse)
    _drop_total(classes, parsed_images)
    return build_dataset(
        builder, listing, "csv", Traits(class_ids=bool(classes)), parsed_images, classes
    )


def _read_open_images(builder: Builder, request: ReadRequest) -> Dataset:
    listing = request.listing
    files = builder.parse_files("csv", request.files, _Parser(builder, listing, {}).parse)
    open_images.keep_downloaded(builder, files)
    open_images.name_classes(builder, listing, files)
    dataset = build_dataset(builder, listing, "csv", Traits(), files)
    return replace(dataset, convention=open_images.convention_of(files))


class _Parser:
    def __init__(self, builder: Builder, listing: Listing, classes: dict[int, str]) -> None:
        self._builder, self._listing, self._classes = builder, listing, classes
        self._names = set(classes.values())

    def parse(self, file: str) -> list[ParsedImage]:
        path, content = self._builder.root / file, self._builder.read_text(file)
        if not (start := _find_table(content)):
            raise text.UnreadableFileError(path, _NO_TABLE if content.strip() else "is empty")
        rows = spreadsheets.read_rows(path, content, start[0])
        header = next((cells for line, cells in rows if line == start[1]), [])
        columns = _from_header(header) or _RETINANET
        boxes = []
        for position, (line, cells) in enumerate(rows):
            is_title = line < start[1] and (columns is not _RETINANET or len(cells) == 1)
            is_header = columns is not _RETINANET and cells == header  # joined files repeat it
            if not (is_title or is_header or (len(cells) == 1 and cells[0].startswith("#"))):
                boxes.append((Place(position, line), cells))
        if columns is not _RETINANET:
            columns |= self._untitled_columns(file, header, columns, [c for _, c in boxes])
        table = _Table(columns, max(len(header), len(_RETINANET)), start[0], boxes)
        if "split" in columns:
            lines = {table.row(cells)["split"]: place.line for place, cells in boxes[::-1]}
            for name, line in lines.items():
                report_unknown_split(self._builder, file, name, line)
        parsed_images: dict[tuple[str, str], ParsedImage] = {}
        for place, cells in boxes:
            self._add_row(parsed_images, table, cells, place)
        return list(parsed_images.values())

    def _untitled_columns(
        self, file: str, header: list[str], columns: _Columns, rows: list[list[str]]
    ) -> _Columns:
        """Find the split and the class if the header has other titles for them."""
        split, classes = _find_untitled(header, columns, rows)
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
        self,
        parsed_images: dict[tuple[str, str], ParsedImage],
        table: _Table,
        cells: list[str],
        place: Place,
    ) -> None:
        row = table.row(cells)
        image, split = self._image(row["file"]), split_named([row.get("split", "")]) or ""
        parsed = parsed_images.setdefault((image, split), ParsedImage(image, subset=split))
        with parsed.reading(place):
            if not image:
                message = f"the row {text.quoted(', '.join(cells))} names no image file"
                raise InvalidRecordError("missing-file_name", message)
            if len(cells) > table.width:
                message = f"a row has {len(cells)} cells, not {table.width}"
                raise InvalidRecordError("value-count", message)
            if row.get("width") and row.get("height"):
                parsed.declare_size(table.number(row, "height"), table.number(row, "width"))
            if not _is_background(row):
                box = shapes.Shape(tuple(table.number(row, corner) for corner in _CORNERS))
                self._add_box(parsed, row, box, place)

    def _add_box(
        self, parsed: ParsedImage, row: dict[str, str], box: shapes.Shape, place: Place
    ) -> None:
        name = row.get("class", UNNAMED_CLASS)
        if name not in self._names and (number := class_id(name)) is not None:
            name = self._classes.get(number, name)
        parsed.add(name, box, place, crowd=is_ticked(row.get("crowd")))
        if self._names and parsed.objects[-1].name not in self._names:
            message = f"the class {text.quoted(parsed.objects.pop().name)} is not in the class list"
            advice = "Declare the class, or correct the object's class."
            parsed.lose(Finding("label-out-of-range", message, "error", help=advice), place)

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


def _drop_total(classes: dict[int, str], parsed_images: dict[str, list[ParsedImage]]) -> None:
    """Remove a spreadsheet's last row of sums. On receipts, "total" is a class that has objects."""
    *others, last = classes or [0]
    is_sum = others and last == sum(others) and _TOTAL.fullmatch(classes[last])
    if is_sum and all(entry.name != classes[last] for entry in all_objects(parsed_images)):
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
