"""A key that a container lacks: a field of a record, a class in a table, or an id."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import islice
from typing import Any, Literal
from xml.etree.ElementTree import Element

import numpy as np
from torch import Tensor

from detsan.detection.adapters.lists import BOX_KEYS, LABEL_KEYS
from detsan.detection.arrays import dtype_name, to_numpy
from detsan.findings import Finding, counted
from detsan.sanitizer.attribution.layout import Layout
from detsan.sanitizer.checks.exceptions.expressions import FailedFrame
from detsan.sanitizer.checks.exceptions.scene import Cause, Context, Scene
from detsan.sanitizer.checks.exceptions.values import parts_in, shown_key, shown_keys
from detsan.sanitizer.recording.peeking import UNKNOWN, as_integer, is_readable, reduced
from detsan.sanitizer.recording.trees import SMALL

# A "record" is as a file holds it, and a "target" has arrays. "records" are looked up by their id.
Role = Literal["record", "target", "line", "names", "numbers", "records"]

_FIELDS = {*BOX_KEYS, *LABEL_KEYS, "category_id", "image_id", "file_name", "segmentation", "masks"}
_FIELDS |= {"bndbox", "annotations"}
_MAX_CLASSES = 25_000
_MAX_ENTRIES = 64  # that are looked at, to tell what a table holds
_FILE_NAME = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$")
_SEPARATORS = re.compile(r"[\s_-]+")
_TYPO = 0.85  # the similarity of two names

_NEEDED = "The code reads this field from every record."
_FROM_ONE = (
    "If the labels count from 1, with 0 for the background, put an entry for the background "
    "first in the table, or subtract 1."
)
_ADD_CLASS = "Add the class to the table and to the model, or leave its objects out."


@dataclass(frozen=True)
class Lookup:
    """A lookup that failed. It can be pickled, to leave a worker."""

    role: Role
    source: str  # of the container
    size: int
    entries: str  # the first keys or names
    key: str | int
    is_by_position: bool = False
    is_annotation: bool = False  # it has fields that annotations have
    is_in_tensor: bool = False  # the key is in an integer tensor, as a label is and a counter not
    close: str | None = None  # an entry that differs by case, spaces or a typo
    conversion: str | None = None  # makes the key one that the table has


def failed_lookup(error: BaseException, frames: list[FailedFrame]) -> Lookup | None:
    """Return the lookup that raised in the first of these frames."""
    for node, container, key_node, key in _absent_keys(error, frames[0]):
        is_spelled = isinstance(key_node, ast.Constant)
        integer = as_integer(key)
        plain_key = key if type(key) is str else integer
        if type(key) is float and key.is_integer():
            plain_key = int(key)
        if plain_key is None or not (role := _role_of(container, plain_key, is_spelled)):
            continue
        keys = [child.tag for child in container] if type(container) is Element else container
        names = [each for each in islice(keys, _MAX_CLASSES) if type(each) is str]
        return Lookup(
            role,
            ast.unparse(node),
            len(keys),
            shown_keys(keys),
            plain_key,
            is_by_position=isinstance(error, IndexError),
            is_annotation=type(container) is Element or not _FIELDS.isdisjoint([*names, plain_key]),
            is_in_tensor=type(key) is Tensor or _is_in_tensor(plain_key, frames),
            close=_closest(plain_key, names),
            conversion=_conversion(key, plain_key, container),
        )
    return None


def _absent_keys(
    error: BaseException, frame: FailedFrame
) -> Iterator[tuple[ast.expr, Any, ast.expr, Any]]:
    """Yield each container that lacks its key, and the key, both with their nodes."""
    for node in frame.nodes:
        match node, error:
            case ast.Subscript(owner, index), KeyError(args=[raised]):
                key, table = reduced(raised), frame.peek(owner)
                is_same = frame.peek(node) is UNKNOWN or type(key) is Tensor
                if type(table) is dict and is_same:
                    yield owner, table, index, key
            case ast.Subscript(owner, index), IndexError():
                key, table = frame.peek(index), frame.peek(owner)
                table = table.tolist() if _is_array_of_names(table) else table
                if type(table) in (list, tuple) and (as_integer(key) or 0) >= len(table):
                    yield owner, table, index, key
            case ast.Call(ast.Attribute(owner, "index"), [index]), ValueError():
                key, table = frame.peek(index), frame.peek(owner)
                is_plain = type(table) in (list, tuple) and type(key) in (str, int)
                if is_plain and _are_all(table, type(key)) and key not in table:
                    yield owner, table, index, key
            case ast.Call(ast.Attribute(owner, "find"), [index]), AttributeError() | TypeError():
                if frame.peek(node) is None and type(element := frame.peek(owner)) is Element:
                    yield owner, element, index, frame.peek(index)


def _is_array_of_names(table: Any) -> bool:
    return type(table) is np.ndarray and table.ndim == 1 and table.dtype.kind == "U"


def _are_all(items: Any, kind: type) -> bool:
    return all(type(reduced(item)) is kind for item in islice(items, _MAX_ENTRIES))


def _role_of(container: Any, key: str | int, is_spelled: bool) -> Role | None:
    """Say what a container is. A key that the code spells out is a field, and others are data."""
    if type(container) is Element:
        return "record"
    if not container:
        return None
    entries = list(
        islice(container.values() if type(container) is dict else container, _MAX_ENTRIES)
    )
    if is_spelled and type(container) is not dict:
        return "line" if _are_all(entries, str) else None
    if is_spelled:
        has_arrays = any(is_readable(reduced(entry)) for entry in entries)
        return None if type(key) is not str else "target" if has_arrays else "record"
    if type(container) is dict and _are_all(entries, dict):
        return "records"
    if type(key) is str and _FILE_NAME.search(key):
        return "records" if type(container) is dict else None
    if len(container) > _MAX_CLASSES:
        return None
    if _are_all(entries, str):
        return None if any(_FILE_NAME.search(str(entry)) for entry in entries) else "names"
    return "numbers" if _are_all(entries, int) else None


def _is_in_tensor(key: str | int, frames: list[FailedFrame]) -> bool:
    parts = (part for f in frames for value in f.variables.values() for part in parts_in(value))
    small = (part for part in filter(is_readable, parts) if np.prod(part.shape) <= SMALL)
    return type(key) is int and any(key in to_numpy(p) for p in small if dtype_name(p) == "int64")


def _closest(key: str | int, names: list[str]) -> str | None:
    """Return the name that differs only by case, spaces or a typo. Another number is no typo."""
    if not isinstance(key, str):
        return None
    by_form = {_SEPARATORS.sub("", name).lower(): name for name in names}
    form, digits = _SEPARATORS.sub("", key).lower(), partial(re.findall, r"\d+")
    alike = [each for each in by_form if digits(each) == digits(form)]
    return next((by_form[each] for each in get_close_matches(form, alike, 1, _TYPO)), None)


def _conversion(key: Any, plain_key: str | int, table: Any) -> str | None:
    if type(table) is not dict:
        return None
    if type(key) is Tensor and plain_key in table:
        return "int"
    if isinstance(plain_key, int):
        return "str" if str(plain_key) in table else None
    return "int" if plain_key.isdecimal() and int(plain_key) in table else None


def explain_lookup(lookup: Lookup, scene: Scene, context: Context) -> Cause | None:
    if lookup.conversion:
        return _of_another_type(lookup)
    if lookup.role in ("record", "target"):
        return _missing_field(lookup, scene, context)
    if lookup.role == "line":
        return _short_line(lookup) if context.is_loading and context.passing.runs else None
    if lookup.role == "records":
        return _unknown_id(lookup) if context.is_loading else None
    if context.is_loading:
        # A list of numbers that is too short is more often a list of ids than of classes.
        is_classes = lookup.role == "names" or not lookup.is_by_position
        return _unknown_class(lookup) if is_classes else None
    if context.layout and (owners := _owners_of_label(context.layout, lookup.key)):
        return Cause(_unknown_class(lookup).finding, owners)
    return _predicted_class(lookup, context.class_count) if context.is_evaluating else None


def _of_another_type(lookup: Lookup) -> Cause:
    finding = Finding(
        "uncaught-exception",
        f"`{lookup.source}` has the key {lookup.key}, but as another type",
        why="A tensor, a string and an int are different keys, even where they print alike.",
        help=f"Convert the key with {lookup.conversion}().",
    )
    return Cause(finding)


def _missing_field(lookup: Lookup, scene: Scene, context: Context) -> Cause | None:
    same = (variable for variable in scene.used if variable.source == lookup.source)
    others_have_it = any(lookup.key in v.keys for v in map(context.passing.of, same) if v)
    if not (lookup.is_annotation or others_have_it):
        return None
    is_record = lookup.role == "record" and (context.is_loading or context.layout is None)
    is_output = not (is_record or context.is_loading or context.is_collating) and (
        context.layout is None or not _lacks(lookup.key, context.layout.tree)
    )
    if is_output:
        return None
    key = shown_key(lookup.key)
    if lookup.close:
        remedy = f"Its field {shown_key(lookup.close)} may be the one that is meant."
    elif is_record:
        remedy = f"Add {key} to the annotations, or handle the records that have none."
    else:
        remedy = f"Return {key} from the dataset for every sample, even one with no objects."
    finding = Finding(
        "annotation-missing" if is_record else "target-malformed",
        f"{'a record' if is_record else 'a target'} has no {key}; it holds {lookup.entries}",
        "error",
        why=_NEEDED,
        help=remedy,
    )
    return Cause(finding, is_faulty=None if is_record else partial(_lacks, lookup.key))


def _lacks(key: str | int, data: Any) -> bool:
    """Whether the data has a target without the key."""
    dicts = (part for part in parts_in(data) if type(part) is dict)
    return any(key not in each and not _FIELDS.isdisjoint(each) for each in dicts)


def _short_line(lookup: Lookup) -> Cause:
    message = f"a line has {counted(lookup.size, 'field')}, and the code reads field {lookup.key}"
    remedy = "Look at this sample's annotations for a short line, or for another separator."
    return Cause(Finding("annotation-syntax", message, certainty="likely", help=remedy))


def _unknown_id(lookup: Lookup) -> Cause:
    finding = Finding(
        "id-dangling",
        f"`{lookup.source}` has no entry for {shown_key(lookup.key)}",
        certainty="likely",
        why="The sample refers to a record that the table does not have.",
        help="Add the record, or leave out the samples that refer to it.",
        notes=(f"It has {lookup.entries}.",),
    )
    return Cause(finding)


def _unknown_class(lookup: Lookup) -> Cause:
    what = f"class {shown_key(lookup.key)} is not in `{lookup.source}`"
    if lookup.close:
        finding = Finding(
            "class-name-variant",
            f"{what}, which has {shown_key(lookup.close)}",
            "error",
            "likely",
            why="The table is searched for the exact spelling.",
            help="Spell the class one way in the annotations and in the table.",
        )
        return Cause(finding)
    is_one_past = lookup.is_by_position and lookup.key == lookup.size
    finding = Finding(
        "label-out-of-range",
        f"{what}, which has {lookup.entries}",
        certainty="likely",
        why="The annotations have a class that the script does not know.",
        help=_FROM_ONE if is_one_past else _ADD_CLASS,
    )
    return Cause(finding)


def _owners_of_label(layout: Layout, key: str | int) -> frozenset[int]:
    targets = layout.detections.targets if layout.detections and isinstance(key, int) else ()
    labels = (to_numpy(target.get("labels", ())) for target in targets)
    return frozenset(n for n, each in enumerate(labels) if key in each)


def _predicted_class(lookup: Lookup, count: int | None) -> Cause | None:
    if not (lookup.is_in_tensor and isinstance(lookup.key, int)):
        return None
    if not (lookup.key <= count if count else lookup.role == "names"):
        return None
    model = f"has {counted(count, 'class')} and predicts" if count else "predicts"
    lacks_background = lookup.key == lookup.size and count in (None, lookup.size + 1)
    finding = Finding(
        "model-config",
        f"the model {model} class {lookup.key}, but `{lookup.source}` has only {lookup.entries}",
        certainty="likely",
        why="A model can predict every class of its head, even one that it was never trained on.",
        help=_FROM_ONE
        if lacks_background
        else "Build the model's head for the classes of your dataset. If the head is right, give "
        "the table an entry for each of its labels.",
        evidence={"classes": count, "table": lookup.size},
    )
    return Cause(finding, is_nobodys=True)
