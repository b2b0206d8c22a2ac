"""Replaces the invalid ids in one COCO file. Valid ids never change."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

from detsan.datasets.fix.edits import Edit, Fix
from detsan.datasets.fix.formats.coco.json_text import Item, JsonText
from detsan.findings import Location

Key = int | str | None


def key_of(written: Any) -> Key:
    """Normalise an id. Converters write 7 in one list and "7" in another."""
    if isinstance(written, str):
        return int(written) if re.fullmatch(r"\d{1,18}", written) else written
    is_whole = isinstance(written, int) or (isinstance(written, float) and written.is_integer())
    return int(written) if is_whole else None


def location_of(document: JsonText, annotation: Item) -> Location:
    numbered = isinstance(annotation.id, int)
    record = f"annotation {annotation.id}" if numbered else f"annotations[{annotation.position}]"
    return Location(document.file, record=record)


def renumber_annotations(document: JsonText, rule: str) -> Iterator[Fix]:
    """Fix the ids that break `rule`. New ids start above the highest, so others stay valid."""
    annotations = document.items("annotations")
    used = {a.id for a in annotations if isinstance(a.id, int)}
    numeric = (key for a in annotations if isinstance(key := key_of(a.id), int))
    fresh, seen = count(max([0, *numeric]) + 1), set()
    for annotation in annotations:
        old, key = annotation.id, key_of(annotation.id)
        if old is None:
            broken, reason = "annotation-missing", "it has no id"
        elif isinstance(old, str):
            broken, reason = "id-unsafe", f"its id is the string {old!r}"
        elif key in seen:
            broken, reason = "id-duplicate", f"an earlier annotation has the id {old}"
        else:
            seen.add(key)
            if key != 0:
                continue
            broken, reason = "id-unsafe", "evaluation never counts a match with id 0"
        if broken == rule:
            new = key if isinstance(key, int) and key > 0 and key not in used else next(fresh)
            used.add(new)
            place = location_of(document, annotation)
            edits = document.update(annotation, {"id": new})
            yield Fix(rule, "renumber an annotation", f"{reason}; it is now {new}", place, edits)


def convert_string_ids(document: JsonText, section: str, reference: str) -> Iterator[Fix]:
    """Convert image or category ids to integers, along with the references to them."""
    users = defaultdict(list)
    for annotation in document.items("annotations"):
        written = document.fields(annotation).get(reference)
        users[key_of(written)].append((annotation, written))
    entries = document.items(section)
    keys = [key_of(entry.id) for entry in entries]
    fresh = count(max((key for key in keys if isinstance(key, int)), default=0) + 1)
    times = Counter(keys)
    for entry, key in zip(entries, keys, strict=True):
        spellings = [entry.id, *(written for _, written in users[key])]
        if key is None or times[key] > 1 or not any(isinstance(id, str) for id in spellings):
            continue
        # Predictions or other files may still use the old id.
        number, safe = (key, True) if isinstance(key, int) else (next(fresh), False)
        edits: list[Edit] = document.update(entry, {"id": number})
        for annotation, _ in users[key]:
            edits += document.update(annotation, {reference: number})
        place = Location(document.file, record=f"{section}[{entry.position}]")
        reason = f"the {reference} {key} is written as a string; it is now {number}"
        yield Fix("id-unsafe", "convert an id to an integer", reason, place, edits, safe=safe)


def drop_dangling(document: JsonText) -> Iterator[Fix]:
    images = {key_of(image.id) for image in document.items("images")}
    annotations = document.items("annotations")
    dangling = [
        a for a in annotations if a.image_id is not None and key_of(a.image_id) not in images
    ]
    # If all are dangling, the ids are wrong, and dropping them would leave only background images.
    if len(dangling) < len(annotations):
        for annotation in dangling:
            reason = f"no image has the id {annotation.image_id!r}"
            place = location_of(document, annotation)
            yield Fix("id-dangling", "drop an object", reason, place, [document.delete(annotation)])
