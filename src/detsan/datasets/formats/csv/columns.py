"""Finds which column holds what, from the header or from RetinaNet's fixed order."""

import re
from collections.abc import Sequence

from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.datasets.spreadsheets import column_key

Columns = dict[str, int]

CORNERS = ("xmin", "ymin", "xmax", "ymax")
RETINANET: Columns = {name: n for n, name in enumerate(("file", *CORNERS, "class"))}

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
    "score": "score",
    "x3": "x3",
}
_NO_CLASS = re.compile(  # titles of the other columns that such tables often have
    r"(unnamed\d*|(row|box|bbox|object|annotation|track|instance)?(id|index|idx)|(box|bbox)?"
    r"(area|width|height|w|h)|depth|channels|conf(idence)?|(is)?(truncated|occluded|difficult|crowd)"
    r"|pose|folder|source|annotator|author|comments?|notes?|date|time(stamp)?|url|fold)"
)
_MIN_ROWS_OF_IDS = 20  # with fewer rows, each may have a class of its own
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_NUMBER_OR_NOTHING = re.compile(r"[-+\d.,eE\s]*")


def from_header(cells: list[str]) -> Columns | None:
    keys = list(map(column_key, cells))
    columns = {
        name: keys.index(found[0])
        for name, titles in _TITLES.items()
        if (found := [title for title in titles.split() if title in keys])
    }
    # With a third point, x1 to y2 are not a box.
    return columns if {"file", *CORNERS} <= columns.keys() and "x3" not in columns else None


def find_untitled(
    header: list[str], columns: Columns, rows: Sequence[list[str]]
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
    """Whether a column holds names or whole numbers, and is not known to hold something else."""
    if _NO_CLASS.fullmatch(key) or len(distinct) == count >= _MIN_ROWS_OF_IDS:
        return False
    if not any(map(_NUMBER_OR_NOTHING.fullmatch, distinct)):
        return not any(value.lower().endswith(IMAGE_SUFFIXES) for value in distinct)
    return bool(key) and not any(map(_FRACTION.fullmatch, distinct))  # pandas' index has no title


def is_retinanet_row(cells: list[str]) -> bool:
    """Whether these are a path, four corners and a class. The last five may be empty."""
    return (
        len(cells) >= len(RETINANET)
        and not any(cells[len(RETINANET) :])
        and cells[0].lower().endswith(IMAGE_SUFFIXES)
        and all(map(_NUMBER_OR_NOTHING.fullmatch, cells[1:5]))
    )


def starts_table(cells: list[str]) -> bool:
    """Whether this is the first row of ground truth. A table with scores holds predictions."""
    columns = from_header(cells)
    return "score" not in columns if columns else is_retinanet_row(cells)
