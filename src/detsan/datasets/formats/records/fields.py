"""Finds the image and the objects in one record, by the usual names of their fields."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from detsan.datasets.folders import IMAGE_SUFFIXES, OTHER_IMAGE_SUFFIXES
from detsan.datasets.formats.reading import shapes
from detsan.datasets.formats.reading.parsed_images import items_of
from detsan.datasets.formats.records.objects import (
    BOX_KEYS,
    CLASS_KEYS,
    LIKE_CLASS,
    OF_EACH_OBJECT,
    UNREAD_KEYS,
    VAGUE_CLASS_KEYS,
    Fields,
    box_of,
    class_of,
    has_box,
    is_nested,
    is_word,
    keyed,
    sides_of,
)
from detsan.datasets.splits import split_named
from detsan.datasets.text import InvalidRecordError, quoted
from detsan.findings import counted

ITSELF = ""  # in place of the key of a record's boxes, if its own fields are the sides of one box

# In each list, the best is first.
IMAGE_KEYS = (
    "filename imagefilename filepath imagepath imgpath imagename imgname imagefile fname pathname "
    "path file image img imageurl imagegcsuri sourceref name imageid imgid patientid id"
).split()
LIST_KEYS = ("objects", "annotations", "annotation", *BOX_KEYS)
_OTHER_PICTURE = re.compile("mask|seg|depth|thumb")
_SPLIT_KEYS = ("split", "subset", "set", "partition", "usage", "aiplatformgoogleapiscommluse")
_MAX_DEPTH = 3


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
    if key == ITSELF and "width" in (sides_of(frozenset(record)) or ((), ""))[0]:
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
    others = [name for name in _boxes_keys(record) if name not in (key, ITSELF, *BOX_KEYS)]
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
            if is_named and any(map(has_box, objects)):
                yield key


def empty_boxes_key(record: Fields) -> str | None:
    """Return the field that is named like a list of boxes, and holds an empty one."""
    for key in LIST_KEYS:
        value = record.get(key)
        inner = keyed(value) if isinstance(value, dict) else {}
        if value == [] or any(inner.get(name) == [] for name in BOX_KEYS):
            return key
    return None


def is_one_box(record: Fields, key: str) -> bool:
    """Return whether a record is a row of a table in which an image may have many rows."""
    value = record.get(key)
    if isinstance(value, dict):
        has_lists = any(isinstance(inner, list) for inner in value.values())
        return not has_lists or has_box(record) or has_box(keyed(value))
    return key == ITSELF or (isinstance(value, list) and bool(value) and not is_nested(value))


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
        if key in BOX_KEYS and found is None and has_box(record):
            return [record]
        if (found := found or boxes_key(inner, depth + 1)) is None and _is_empty(inner):
            return []
        return objects_of(inner, found or ITSELF, depth + 1, check_counts)
    if isinstance(value, str):
        raise InvalidRecordError("not-a-list", f"{quoted(value)} is not a valid list of boxes")
    box_key = key if key in BOX_KEYS else "bbox"
    if not is_nested(items := items_of(value, quoted(key))):
        return [_without_image(record) | {box_key: items}]
    objects = [keyed(item) if isinstance(item, dict) else _bare(box_key, item) for item in items]
    shared = _shared_fields(record, is_of_objects=depth > 0)
    shared.pop(key, None)
    if any(class_of(entry) is not None for entry in objects):
        shared = _without_classes(shared)
    return _with_columns(objects, shared, check_counts)


def _is_empty(inner: Fields) -> bool:
    """Return whether these fields have a list of objects that is empty, and nothing like a box."""
    rest = [value for value in inner.values() if value != []]
    return len(rest) < len(inner) and all(isinstance(value, str | None) for value in rest)


def _with_shared(own: Fields, shared: Fields) -> Fields:
    """Add a record's fields to those of its objects. If both have a class, one is the image's."""
    return (shared if class_of(own) is None else _without_classes(shared)) | own


def _without_classes(shared: Fields) -> Fields:
    return {name: value for name, value in shared.items() if name in OF_EACH_OBJECT}


def _own_objects(record: Fields) -> list[Any]:
    """Return the record as one object, or as several if each side is a list."""
    names, _ = sides_of(frozenset(record)) or ((), "")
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
        elif len(column) != len(objects) and check_counts and name not in UNREAD_KEYS:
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
        if name in OF_EACH_OBJECT
        or (name in CLASS_KEYS and not _lists_boxes(value))
        or (name in VAGUE_CLASS_KEYS and is_of_objects)
        or (_is_flat_list(value) and (name == "names" or LIKE_CLASS.search(name)))
    }


def _lists_boxes(value: Any) -> bool:
    items = value if isinstance(value, list) else ()
    return any(isinstance(item, dict) and has_box(keyed(item)) for item in items)


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not is_nested(value)


def _without_image(record: Fields) -> Fields:
    image = image_of(record)
    return {k: value for k, value in record.items() if k not in IMAGE_KEYS or value != image}


def _bare(box_key: str, item: Any) -> Fields:
    """Return the fields of a list of four numbers, which may start or end with a class name."""
    if isinstance(item, list) and len(item) == 5:
        for name, numbers in ((item[0], item[1:]), (item[4], item[:4])):
            if is_word(name):
                return {box_key: numbers, "label": name}
    return {box_key: item}


def _has_own_fields(value: Any) -> bool:
    return isinstance(value, dict) or any(isinstance(item, dict) for item in value)


def split_class_cells(records: list[Fields], key: str) -> None:
    """Turn classes such as "cat,dog" into lists, if most records have one part for each box."""
    listing = [r for r in records if isinstance(r.get(key), list) and is_nested(r[key])]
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
            if isinstance(value, list) and 0 < len(value) == count and all(map(is_word, value)):
                yield name, value


def word_keys(entry: Fields) -> list[str]:
    """Return the fields of no known meaning that hold words, and so may hold a class."""
    known = (*IMAGE_KEYS, *_SPLIT_KEYS, *OF_EACH_OBJECT, "source")
    return [key for key, value in entry.items() if key not in known and is_word(value)]
