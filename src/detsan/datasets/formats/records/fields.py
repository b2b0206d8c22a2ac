"""Finds the image, the boxes and the classes in one record, by the usual names of their fields."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from detsan.datasets.folders import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES
from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.parsed_images import items_of
from detsan.datasets.formats.reading.spreadsheets import column_key
from detsan.datasets.splits import split_named
from detsan.datasets.text import InvalidRecordError, quoted
from detsan.detection.boxes import BOX_FORMATS, BoxFormat
from detsan.findings import counted

Fields = dict[str, Any]  # by `column_key`

# Besides a stated format: four bare numbers, a point and a size, and that as CreateML writes it.
Style = BoxFormat | Literal["bare", "sized", "createml"]

ITSELF = ""  # in place of the key of a record's boxes, if its own fields are the sides of one box

# In each list, the best is first.
IMAGE_KEYS = (
    "filename imagefilename filepath imagepath imgpath imagename imgname imagefile fname pathname "
    "path file image img imageurl imagegcsuri sourceref name imageid imgid patientid id"
).split()
_BOX_KEYS = (
    *(
        f"{name}{format}"
        for format in BOX_FORMATS
        for name in ("bbox", "bboxes", "box", "boxes", "")
    ),
    *"bbox bboxes boxes box boundingbox boundingboxes bndbox box2d boxesstring gtboxes gtbboxes "
    "coordinates coords bounds rect rects rectangle".split(),
)
LIST_KEYS = ("objects", "annotations", "annotation", *_BOX_KEYS)
CLASS_KEYS = (
    "classname classnames categoryname categorynames labelname labelnames displayname label labels "
    "category categories class classes classlabel classlabels cls species "
    "categoryid categoryids classid classids labelid labelids"
).split()
_VAGUE_CLASS_KEYS = ("name", "names", "tag", "tags", "type")  # of a record, about its image
_SHAPE_NAMES = ("rect", "rectangle", "box", "bbox")
_LIKE_CLASS = re.compile(r"(class|label|category|type|target)(es|s|name|id)?$")
_ROW_OF_NUMBERS = re.compile(r"(?: [\d.]+){4}")  # "opacity 1 10 20 30 40" is no class
_OTHER_PICTURE = re.compile("mask|seg|depth|thumb")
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
_UNREAD_KEYS = ("segmentation", "polygon", "mask", "masks", "keypoints", "angle", "rotation")
_OF_EACH_OBJECT = (*_SCORE_KEYS, *_FORMAT_KEYS, *_UNREAD_KEYS, "iscrowd", "difficult")
_WORD = re.compile(r"[^\W\d]{2}")
_SPLIT_KEYS = ("split", "subset", "set", "partition", "usage", "aiplatformgoogleapiscommluse")
_MAX_DEPTH = 3


class Box(NamedTuple):
    numbers: tuple[float, ...]
    style: Style


_key = lru_cache(maxsize=4096)(column_key)


def keyed(written: Mapping[Any, Any]) -> Fields:
    return {_key(str(name)): value for name, value in written.items()}


def is_image_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES + OTHER_IMAGE_SUFFIXES)


def image_of(record: Fields) -> str:
    """Return the path or the id of a record's image, or "" if it has none."""
    if isinstance(image := record.get("image"), dict):
        record = record | keyed(image)
    values = [record[key] for key in IMAGE_KEYS if isinstance(record.get(key), str | int)]
    others = (value for key, value in record.items() if not _OTHER_PICTURE.search(key))
    if named := next(filter(is_image_name, [*values, *others]), None):
        return str(named)
    if "videoid" in record and "videoframe" in record:  # Kaggle's folders of frames
        return f"video_{record['videoid']}/{record['videoframe']}.jpg"
    return next(filter(None, (str(value).strip() for value in values)), "")


def split_of(record: Fields) -> str:
    """Return the split as it is written, or "" if the record has none."""
    if isinstance(labels := record.get("dataitemresourcelabels"), dict):  # Vertex AI
        record = keyed(labels)
    written = [str(record[key]) for key in _SPLIT_KEYS if record.get(key) not in (None, "")]
    return max(written, key=lambda name: bool(split_named([name])), default="")


def size_of(record: Fields, key: str) -> tuple[Any, Any]:
    """Return the height and the width that a record gives its image. They may be None."""
    for prefix in ("image", "img") if _is_size_of_box(record, key) else ("image", "img", ""):
        if f"{prefix}width" in record:
            return record.get(f"{prefix}height"), record[f"{prefix}width"]
    return None, None


def _is_size_of_box(record: Fields, key: str) -> bool:
    """Return whether a record's own width and height are those of its only box."""
    if key == ITSELF and "width" in (_sides(frozenset(record)) or ((), ""))[0]:
        return True
    with suppress(InvalidRecordError):
        size = [shapes.number(record.get(name), name) for name in ("width", "height")]
        x, y, *rest = box_of(record).numbers
        return bool(x or y) and size in (rest, [rest[0] - x, rest[1] - y])
    return False


def boxes_key(record: Fields, depth: int = 0) -> str | None:
    """Return the field in which a record has a readable box, if there is one."""
    return next(_boxes_keys(record, depth), None)


def other_boxes_keys(record: Fields, key: str) -> list[str]:
    """Return the fields with boxes that are not read. `bbox` and such only repeat the others."""
    others = [name for name in _boxes_keys(record) if name not in (key, ITSELF, *_BOX_KEYS)]
    if isinstance(record.get(key), dict) and (inner := boxes_key(value := keyed(record[key]))):
        others += other_boxes_keys(value, inner)
    return others


def _boxes_keys(record: Fields, depth: int = 0) -> Iterator[str]:
    nested = [key for key, value in record.items() if key and isinstance(value, list | dict)]
    for key in dict.fromkeys([*(key for key in LIST_KEYS if key in record), *nested, ITSELF]):
        with suppress(InvalidRecordError):
            objects = objects_of(record, key, depth, check_counts=False)
            # Any list of four numbers could be a box, so those need a name that says so.
            is_named = key in LIST_KEYS or key == ITSELF or _has_own_fields(record[key])
            if is_named and any(map(_has_box, objects)):
                yield key


def empty_boxes_key(record: Fields) -> str | None:
    """Return the field that is named like a list of boxes, and holds an empty one."""
    for key in LIST_KEYS:
        value = record.get(key)
        inner = keyed(value) if isinstance(value, dict) else {}
        if value == [] or any(inner.get(name) == [] for name in _BOX_KEYS):
            return key
    return None


def is_one_box(record: Fields, key: str) -> bool:
    """Return whether a record is a row of a table in which an image may have many rows."""
    value = record.get(key)
    if isinstance(value, dict):
        has_lists = any(isinstance(inner, list) for inner in value.values())
        return not has_lists or _has_box(record) or _has_box(keyed(value))
    return key == ITSELF or (isinstance(value, list) and bool(value) and not _is_nested(value))


def objects_of(record: Fields, key: str, depth: int = 0, check_counts: bool = True) -> list[Any]:
    """Return the fields of each object under `key`. Raises `InvalidRecordError`."""
    if key == ITSELF:
        return _own_objects(record)
    if key not in record:
        raise InvalidRecordError("missing-bbox", f"a record has no {quoted(key)}")
    if (value := record[key]) in (None, "", [], {}):
        return []
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        inner = _with_shared(keyed(value), _shared_fields(record))
        found = next((name for name in LIST_KEYS if name in inner), None)
        if key in _BOX_KEYS and found is None and _has_box(record):
            return [record]
        if (found := found or boxes_key(inner, depth + 1)) is None and [] in inner.values():
            return []
        return objects_of(inner, found or ITSELF, depth + 1, check_counts)
    if isinstance(value, str):
        raise InvalidRecordError("not-a-list", f"{quoted(value)} is not a valid list of boxes")
    box_key = key if key in _BOX_KEYS else "bbox"
    if not _is_nested(items := items_of(value, quoted(key))):
        return [_without_image(record) | {box_key: items}]
    objects = [keyed(item) if isinstance(item, dict) else _bare(box_key, item) for item in items]
    shared = _shared_fields(record, is_of_objects=depth > 0)
    shared.pop(key, None)
    if any(class_of(entry) is not None for entry in objects):
        shared = _without_classes(shared)
    return _with_columns(objects, shared, check_counts)


def _with_shared(own: Fields, shared: Fields) -> Fields:
    """Add a record's fields to those of its objects. If both have a class, one is the image's."""
    return (shared if class_of(own) is None else _without_classes(shared)) | own


def _without_classes(shared: Fields) -> Fields:
    return {name: value for name, value in shared.items() if name in _OF_EACH_OBJECT}


def _own_objects(record: Fields) -> list[Any]:
    """Return the record as one object, or as several if each side is a list."""
    names, _ = _sides(frozenset(record)) or ((), "")
    if names and all(record[name] in (None, "") for name in names):
        return []
    if names and isinstance(first := record[names[0]], list):
        columns = _shared_fields(record, is_of_objects=True) | {n: record[n] for n in names}
        return _with_columns([{} for _ in first], columns, check_counts=True)
    return [_without_image(record)]


def _with_columns(objects: list[Fields], columns: Fields, check_counts: bool) -> list[Fields]:
    """Give each object its value of each list, and every single value."""
    for name, column in columns.items():
        if not isinstance(column, list):
            column = [column] * len(objects)
        elif len(column) != len(objects) and check_counts and name not in _UNREAD_KEYS:
            counts = f"{counted(len(column), 'value')} of {quoted(name)}"
            message = f"a record has {counts} for {counted(len(objects), 'object')}"
            raise InvalidRecordError("value-count", message)
        for entry, value in zip(objects, column, strict=False):
            entry.setdefault(name, value)
    return objects


def _shared_fields(record: Fields, is_of_objects: bool = False) -> Fields:
    """Return the fields beside a list of boxes that describe those boxes."""
    return {
        name: value
        for name, value in record.items()
        if name in _OF_EACH_OBJECT
        or (name in CLASS_KEYS and not _lists_boxes(value))
        or (name in _VAGUE_CLASS_KEYS and is_of_objects)
        or (_is_flat_list(value) and (name == "names" or _LIKE_CLASS.search(name)))
    }


def _lists_boxes(value: Any) -> bool:
    items = value if isinstance(value, list) else ()
    return any(isinstance(item, dict) and _has_box(keyed(item)) for item in items)


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not _is_nested(value)


def _without_image(record: Fields) -> Fields:
    image = image_of(record)
    return {k: value for k, value in record.items() if k not in IMAGE_KEYS or value != image}


def _bare(box_key: str, item: Any) -> Fields:
    """Return the fields of a list of four numbers, which may start or end with a class name."""
    if isinstance(item, list) and len(item) == 5:
        for name, numbers in ((item[0], item[1:]), (item[4], item[:4])):
            if _is_word(name):
                return {box_key: numbers, "label": name}
    return {box_key: item}


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(_WORD.search(value))


def _is_nested(items: list[Any]) -> bool:
    return any(isinstance(item, list | dict) for item in items)


def _has_own_fields(value: Any) -> bool:
    return isinstance(value, dict) or any(isinstance(item, dict) for item in value)


def _has_box(entry: Fields) -> bool:
    with suppress(InvalidRecordError):
        return bool(box_of(entry))
    return False


def box_of(entry: Fields) -> Box:
    """Return an object's box. Raises `InvalidRecordError`."""
    key = next((key for key in _BOX_KEYS if entry.get(key) is not None), None)
    value = entry if key is None else entry[key]
    if isinstance(value, dict):
        box = _named_box(keyed(value))
        if "rectanglelabels" in entry:  # Label Studio's CSV has percentages
            return Box(tuple(number / 100 for number in box.numbers), "xywh")
        if box.style == "sized" and key == "coordinates":
            box = box._replace(style="createml")
        return box if box.style in BOX_FORMATS else _as_stated(box, entry)
    if len(items := items_of(value, "a box")) == 2 and _is_nested(items):
        return Box(tuple(shapes.points_of(items).ravel().tolist()), "xyxy")
    if len(items) != 4:
        raise InvalidRecordError("value-count", f"a box has {counted(len(items), 'value')}, not 4")
    numbers = tuple(shapes.number(item, "coordinate") for item in items)
    named = [name for name in BOX_FORMATS if str(key).endswith(name)]
    return Box(numbers, named[-1]) if named else _as_stated(Box(numbers, "bare"), entry)


def _named_box(fields: Fields) -> Box:
    if not (sides := _sides(frozenset(fields))):
        points = {name: keyed(value) for name, value in fields.items() if isinstance(value, dict)}
        fields = {name + axis: v for name, point in points.items() for axis, v in point.items()}
    if not (sides := sides or _sides(frozenset(fields))):
        raise InvalidRecordError("missing-bbox", "an object has no box, or lacks one of its sides")
    return Box(tuple(shapes.number(fields[name], name) for name in sides[0]), sides[1])


@lru_cache(maxsize=256)
def _sides(keys: frozenset[str]) -> tuple[tuple[str, ...], Style] | None:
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
        return next(filter(_is_word, values), values[0])
    keys = (*_VAGUE_CLASS_KEYS, *filter(_LIKE_CLASS.search, entry))
    names = (_class_in(entry.get(key)) for key in keys)
    return next((n for n in names if n is not None and str(n).lower() not in _SHAPE_NAMES), None)


def _class_in(value: Any) -> Any:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, dict):
        return _first(keyed(value), ("name", "label", "id"))
    is_no_class = isinstance(value, str) and (not value or _ROW_OF_NUMBERS.search(value))
    return None if is_no_class else value


def split_class_cells(records: list[Fields], key: str) -> None:
    """Turn classes such as "cat,dog" into lists, if most records have one part for each box."""
    listing = [r for r in records if isinstance(r.get(key), list) and _is_nested(r[key])]
    for name in CLASS_KEYS:
        written = [record for record in listing if isinstance(record.get(name), str)]
        several = [record for record in written if len(record[key]) > 1]
        for mark in (",", ";", "|", None):
            if 2 * sum(len(r[name].split(mark)) == len(r[key]) for r in several) > len(several):
                for record in written:
                    record[name] = [part.strip() for part in record[name].split(mark)]
                break


def word_lists(record: Fields, key: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the lists beside a record's boxes that have a word for each box."""
    with suppress(InvalidRecordError):
        count = len(objects_of(record, key))
        inner = keyed(record[key]) if isinstance(record.get(key), dict) else {}
        for name, value in (record | inner).items():
            if isinstance(value, list) and 0 < len(value) == count and all(map(_is_word, value)):
                yield name, value


def word_keys(entry: Fields) -> list[str]:
    """Return the fields of no known meaning that hold words, and so may hold a class."""
    known = (*IMAGE_KEYS, *_SPLIT_KEYS, *_OF_EACH_OBJECT, "source")
    return [key for key, value in entry.items() if key not in known and _is_word(value)]


def outline_kind(entry: Fields) -> str | None:
    """Return the field with an object's shape, if it has such a shape in place of a box."""
    kind = next((key for key in _OUTLINE_KEYS if entry.get(key)), None)
    return kind if kind and _first(entry, _BOX_KEYS) is None and not _has_box(entry) else None


def unread_keys(entry: Fields) -> list[str]:
    """Return the fields that say more about an object's shape than its box does."""
    return [key for key in _UNREAD_KEYS if entry.get(key) not in (None, "", "0", 0, [])]


def is_prediction(entry: Fields) -> bool:
    """Return whether an object has a score. Some tools give every label a confidence of 1."""
    scores = str(_first(entry, _SCORE_KEYS))
    return entry.get("score") is not None or scores not in ("None", "1", "1.0")


def _first(entry: Fields, keys: Iterable[str]) -> Any:
    return next((entry[key] for key in keys if entry.get(key) not in (None, "")), None)
