"""Finds which column holds what, from the header or from RetinaNet's fixed order."""

import re

from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.spreadsheets import column_key

Columns = dict[str, int]

CORNERS = ("xmin", "ymin", "xmax", "ymax")
RETINANET: Columns = {name: n for n, name in enumerate(("file", *CORNERS, "class"))}

_TITLES = {  # best first
    "file": "filename filepath imagepath imgpath imagename imgname imagefile path file image img "
    "imageid frame",
    "class": "class classname label labelname category categoryname name classid categoryid",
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
