"""Finds the box and the class of one object, by the usual names of its fields."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.parsed_images import items_of
from detsan.datasets.formats.reading.spreadsheets import column_key
from detsan.datasets.text import InvalidRecordError, quoted
from detsan.detection.boxes import BOX_FORMATS, BoxFormat
from detsan.findings import counted

Fields = dict[str, Any]  # by `column_key`

# Besides a stated format: four bare numbers, a point and a size, and that as CreateML writes it.
Style = BoxFormat | Literal["bare", "sized", "createml"]

# In each list, the best is first.
BOX_KEYS = (
    *(
        f"{name}{format}"
        for format in BOX_FORMATS
        for name in ("bbox", "bboxes", "box", "boxes", "")
    ),
    *"bbox bboxes boxes box boundingbox boundingboxes bndbox box2d boxesstring gtboxes gtbboxes "
    "coordinates coords bounds rect rects rectangle".split(),
)
CLASS_KEYS = (
    "classname classnames categoryname categorynames labelname labelnames displayname label labels "
    "category categories class classes classlabel classlabels cls species "
    "categoryid categoryids classid classids labelid labelids"
).split()
VAGUE_CLASS_KEYS = ("name", "names", "tag", "tags", "type")  # of a record, about its image
_SHAPE_NAMES = ("rect", "rectangle", "box", "bbox")
LIKE_CLASS = re.compile(r"(class|label|category|type|target)(es|s|name|id)?$")
_ROW_OF_NUMBERS = re.compile(r"(?: [\d.]+){4}")  # "opacity 1 10 20 30 40" is no class
_SCORE_KEYS = ("score", "scores", "confidence", "confidences", "conf", "probability")
_FORMAT_KEYS = ("bboxformat", "boxformat", "bboxmode")
_FORMAT_OF_NAME: dict[str, BoxFormat] = {
    **{name: name for name in BOX_FORMATS},
    **dict.fromkeys(("pascalvoc", "voc", "albumentations", "xyxyabs", "0"), "xyxy"),
    **dict.fromkeys(("coco", "xywhabs", "1"), "xywh"),  # the numbers are Detectron2's BoxMode
    "yolo": "cxcywh",
}
_SIZES = [  # in a row with `box_width`, the plain `width` is the image's
    (prefix + width, prefix + height)
    for prefix in ("bbox", "box", "")
    for width, height in (("w", "h"), ("width", "height"))
]
_POINTS: dict[Style, str] = {
    "xywh": "xmin,ymin x1,y1 x0,y0 left,top",
    "cxcywh": "cx,cy xc,yc xcenter,ycenter centerx,centery xcentre,ycentre",
    "sized": "x,y",
}
_CORNERS = (
    "xmin,ymin,xmax,ymax x0,y0,x1,y1 x1,y1,x2,y2 left,top,right,bottom minx,miny,maxx,maxy "
    "xtl,ytl,xbr,ybr topx,topy,bottomx,bottomy topleftx,toplefty,bottomrightx,bottomrighty "
    "minimumc,minimumr,maximumc,maximumr"
)
_SIDES: list[tuple[tuple[str, ...], Style]] = [
    *((tuple(names.split(",")), "xyxy") for names in _CORNERS.split()),
    *(
        ((*point.split(","), *size), style)
        for style, points in _POINTS.items()
        for point in points.split()
        for size in _SIZES
    ),
]
_OUTLINE_KEYS = ("poly2d", "polygon", "points", "point", "polyline", "segmentation")
UNREAD_KEYS = ("segmentation", "polygon", "mask", "masks", "keypoints", "angle", "rotation")
OF_EACH_OBJECT = (*_SCORE_KEYS, *_FORMAT_KEYS, *UNREAD_KEYS, "iscrowd", "difficult")
_WORD = re.compile(r"[^\W\d]{2}")


class Box(NamedTuple):
    numbers: tuple[float, ...]
    style: Style


_key = lru_cache(maxsize=4096)(column_key)


def keyed(written: Mapping[Any, Any]) -> Fields:
    return {_key(str(name)): value for name, value in written.items()}


def is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(_WORD.search(value))


def is_nested(items: list[Any]) -> bool:
    return any(isinstance(item, list | dict) for item in items)


def has_box(entry: Fields) -> bool:
    with suppress(InvalidRecordError):
        return bool(box_of(entry))
    return False


def box_of(entry: Fields) -> Box:
    """Return an object's box. Raises `InvalidRecordError`."""
    key = next((key for key in BOX_KEYS if entry.get(key) is not None), None)
    value = entry if key is None else entry[key]
    if isinstance(value, dict):
        box = _named_box(keyed(value))
        if "rectanglelabels" in entry:  # Label Studio's CSV has percentages
            return Box(tuple(number / 100 for number in box.numbers), "xywh")
        if box.style == "sized" and key == "coordinates":
            box = box._replace(style="createml")
        return box if box.style in BOX_FORMATS else _as_stated(box, entry)
    if len(items := items_of(value, "a box")) == 2 and is_nested(items):
        return Box(tuple(shapes.points_of(items).ravel().tolist()), "xyxy")
    if len(items) != 4:
        raise InvalidRecordError("value-count", f"a box has {counted(len(items), 'value')}, not 4")
    numbers = tuple(shapes.number(item, "coordinate") for item in items)
    named = [name for name in BOX_FORMATS if str(key).endswith(name)]
    return Box(numbers, named[-1]) if named else _as_stated(Box(numbers, "bare"), entry)


def _named_box(fields: Fields) -> Box:
    if not (sides := sides_of(frozenset(fields))):
        points = {name: keyed(value) for name, value in fields.items() if isinstance(value, dict)}
        fields = {name + axis: v for name, point in points.items() for axis, v in point.items()}
    if not (sides := sides or sides_of(frozenset(fields))):
        raise InvalidRecordError("missing-bbox", "an object has no box, or lacks one of its sides")
    return Box(tuple(shapes.number(fields[name], name) for name in sides[0]), sides[1])


@lru_cache(maxsize=256)
def sides_of(keys: frozenset[str]) -> tuple[tuple[str, ...], Style] | None:
    """Return the four keys that give a box, in order, and what they mean."""
    if "x3" in keys:  # these are the corners of a polygon
        return None
    for prefix in ("bbox", "box", "roi", ""):
        for names, style in _SIDES:
            if keys.issuperset(found := tuple(prefix + name for name in names)):
                return found, style
    return None


def _as_stated(box: Box, entry: Fields) -> Box:
    if (written := _first(entry, _FORMAT_KEYS)) is None:
        return box
    if not (style := _FORMAT_OF_NAME.get(_key(str(written)).removeprefix("boxmode"))):
        message = f"the box format {quoted(str(written))} is not one of {', '.join(BOX_FORMATS)}"
        raise InvalidRecordError("unknown-box-format", message)
    return box._replace(style=style)


def class_of(entry: Fields) -> Any:
    """Return an object's class as it is written, or None if it has none."""
    values = [name for key in CLASS_KEYS if (name := _class_in(entry.get(key))) is not None]
    if values:
        return next(filter(is_word, values), values[0])
    keys = (*VAGUE_CLASS_KEYS, *filter(LIKE_CLASS.search, entry))
    names = (_class_in(entry.get(key)) for key in keys)
    return next((n for n in names if n is not None and str(n).lower() not in _SHAPE_NAMES), None)


def _class_in(value: Any) -> Any:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, dict):
        return _first(keyed(value), ("name", "label", "id"))
    is_no_class = isinstance(value, str) and (not value or _ROW_OF_NUMBERS.search(value))
    return None if is_no_class else value


def outline_kind(entry: Fields) -> str | None:
    """Return the field with an object's shape, if it has such a shape in place of a box."""
    kind = next((key for key in _OUTLINE_KEYS if entry.get(key)), None)
    return kind if kind and _first(entry, BOX_KEYS) is None and not has_box(entry) else None


def unread_keys(entry: Fields) -> list[str]:
    """Return the fields that say more about an object's shape than its box does."""
    return [key for key in UNREAD_KEYS if entry.get(key) not in (None, "", "0", 0, [])]


def is_prediction(entry: Fields) -> bool:
    """Return whether an object has a score. Some tools give every label a confidence of 1."""
    scores = str(_first(entry, _SCORE_KEYS))
    return entry.get("score") is not None or scores not in ("None", "1", "1.0")


def _first(entry: Fields, keys: Iterable[str]) -> Any:
    return next((entry[key] for key in keys if entry.get(key) not in (None, "")), None)
