"""Brings JSON and JSON-MIN into one form, and says which image of a task each result is on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.spreadsheets import column_key
from detsan.datasets.text import InvalidRecordError

Results = list[tuple[int, Any]]  # each with its position in the annotation

_GEOMETRY = ("x", "points", "rle", "vertices", "imageDataURL")
_MEASURES = (*_GEOMETRY, "y", "width", "height", "radiusX", "radiusY")
_USUAL_KEY = "image"


def is_region(value: Any) -> bool:
    """Whether a result's value is drawn on an image. The others describe the whole image."""
    return isinstance(value, dict) and any(key in value for key in _GEOMETRY)


def full_tasks(entries: list[Any]) -> list[Any]:
    """Rebuild the tasks of JSON-MIN, which has one entry per annotation. Keep other entries."""
    tasks, known = [], dict[str, Any]()
    for entry in entries:
        if not isinstance(entry, dict) or "data" in entry:
            tasks.append(entry)
            continue
        task: dict[str, Any] = {"id": entry.get("id"), "data": entry, "annotations": []}
        key = repr((entry.get("id", len(tasks)), _addresses(entry)))
        if known.setdefault(key, task) is task:
            tasks.append(task)
        if (results := list(_minimal_results(entry))) or entry.get("annotation_id"):
            annotation = {"result": results, "updated_at": entry.get("updated_at", "")}
            known[key]["annotations"].insert(0, annotation)  # the export has the latest first
    return tasks


def _minimal_results(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the results their ids back: each tool lists a region again, with the same geometry."""
    seen = Counter[tuple[str, str]]()
    first_tool: dict[str, str] = {}
    for tool, values in entry.items():
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict):
                geometry = repr([value.get(key) for key in _MEASURES])
                # Two tools that both draw and label, such as <RectangleLabels>, share no region.
                kind = next((k for k in value if k.endswith("labels") and k != "labels"), tool)
                seen[geometry, kind] += 1
                region = f"{seen[geometry, kind]} {geometry}"
                to_name = first_tool.setdefault(region, tool)
                yield value | {"id": region, "to_name": to_name, "value": value}


def target_of(result: Any) -> str | None:
    """Return the name of the <Image> tag that a region is on, or None for another result."""
    is_drawn = isinstance(result, dict) and is_region(result.get("value"))
    return str(result.get("to_name", "")) if is_drawn else None


def by_image(data: dict[str, Any], results: list[Any], targets: set[str]) -> dict[str, Results]:
    """Return the results for each image address. Raises `InvalidRecordError`.

    `targets` are the tags that the whole project draws on. An export does not say which key of the
    data a tag shows, so with several images their names must match.
    """
    addresses = _addresses(data)
    if not addresses:
        raise InvalidRecordError("missing-file_name", "a task names no image")
    keys = {target: _key_for(target, list(addresses), len(targets)) for target in targets}
    shown = [key for key in addresses if key in keys.values()] or [next(iter(addresses))]
    grouped: dict[str, Results] = {address: [] for key in shown for address in addresses[key]}
    for position, result in enumerate(results):
        fields = result if isinstance(result, dict) else {}
        of_key = addresses.get(keys.get(str(fields.get("to_name", ""))) or "", [])
        item = fields.get("item_index", 0 if len(of_key) == 1 else None)
        if type(item) is int and 0 <= item < len(of_key):
            grouped[of_key[item]].append((position, result))
        elif target_of(result) is None:
            grouped[addresses[shown[0]][0]].append((position, result))
        else:
            message = (
                f"a task has several images ({', '.join(addresses)}), and does not say which one "
                "a region is on. Export it as JSON, with each <Image> named after its data key"
            )
            raise InvalidRecordError("several-images", message)
    return grouped


def _key_for(target: str, keys: list[str], target_count: int) -> str | None:
    if named := [key for key in keys if column_key(key) == column_key(target)]:
        return named[0]
    return keys[0] if len(keys) == 1 or (target_count == 1 and keys[0] == _USUAL_KEY) else None


def _addresses(data: dict[str, Any]) -> dict[str, list[str]]:
    """Return the images under each key, the usual key first. The project chooses the keys."""
    found = {}
    for key in sorted(data, key=lambda key: key != _USUAL_KEY):
        items = data[key] if isinstance(data[key], list) else [data[key]]
        if items and all(_is_address(item, key) for item in items):
            found[key] = items
    return found


def _is_address(value: Any, key: str) -> bool:
    if not (value and isinstance(value, str)):
        return False
    return key == _USUAL_KEY or any(p.lower().endswith(IMAGE_SUFFIXES) for p in value.split("?"))
