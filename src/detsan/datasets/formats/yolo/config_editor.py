"""Edits a data.yaml or a Darknet .data file, and keeps its comments. No class changes its id."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from detsan.datasets.folders import as_posix, folder_of
from detsan.datasets.formats.editing.edits import Fix, Splice, leads_to, path_fix, relative_to
from detsan.datasets.formats.editing.inventory import OUTSIDE, Inventory
from detsan.datasets.formats.editing.working_copy import WorkingCopy
from detsan.datasets.formats.yolo.config import is_given, split_of_key
from detsan.datasets.formats.yolo.ultralytics import standard_key
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.datasets.table import Dataset
from detsan.findings import Location

_DARKNET_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S.*?)[ \t\r]*$", re.MULTILINE)
_ANCHOR = re.compile(r"(&\S+\s+)?")
_PLAIN_WORD = re.compile(r"[\w./][\w./-]*")
_MAX_UNUSED_IDS = 1000  # each becomes an output of the model


@dataclass(frozen=True)
class _Setting:
    key: str
    value: str
    line: int
    start: int  # of the value
    end: int


def fix_config_paths(copy: WorkingCopy, dataset: Dataset, inventory: Inventory) -> Iterator[Fix]:
    if not (file := inventory.config_file):
        return
    text, darknet = copy.text(file), inventory.is_darknet
    settings = list(_darknet_settings(text) if darknet else _yaml_settings(text))
    # Darknet runs from the dataset's root. YAML loaders start from the file's folder and `path`.
    start = "" if darknet else folder_of(file)
    targets = [(s, place) for s in settings if (place := _target_of(s, dataset, inventory))]
    for base in (setting for setting in settings if setting.key == "path" and not darknet):
        folder = posixpath.normpath(posixpath.join(start, base.value))
        inside = folder in inventory.folders
        if inside and all(leads_to(s.value, place, [folder]) for s, place in targets):
            return
        yield replace(_remove_base(copy, file, base), required=True)
    for setting, place in targets:
        if not leads_to(setting.value, place, {start, folder_of(file)}):
            path = relative_to(place, start)
            if not (darknet or _PLAIN_WORD.fullmatch(path)):
                path = json.dumps(path, ensure_ascii=False)
            splice = Splice(file, setting.start, setting.end, path)
            fix = path_fix(Location(file, setting.line), setting.value, splice)
            yield replace(fix, required=True)


def _target_of(setting: _Setting, dataset: Dataset, inventory: Inventory) -> str | None:
    """Return the path in the copy that a setting should point to."""
    assert inventory.config is not None
    split = split_of_key(setting.key)
    if setting.key == "backup":  # or training on the copy would write into the source
        is_absolute = os.path.isabs(setting.value)
        return inventory.placement.place(Path(setting.value)) if is_absolute else None
    if not (split or setting.key == "names") or not is_given(setting.value):
        return None
    if found := inventory.config.resolve(as_posix(setting.value)):
        # A file that was left out must not be read through the copy's config either.
        absent = f"{OUTSIDE}/{found.name}" if os.path.isfile(found) else None
        return inventory.placement.place(found) or absent
    # The path does not exist, so the reader found the split by its name.
    folders = {
        folder_of(dataset.images.file[image]) for image in dataset.splits.get(split or "", ())
    }
    alone = len(inventory.config.splits.get(split or "", ())) == 1
    return posixpath.commonpath(folders) if folders and alone else None


def _remove_base(copy: WorkingCopy, file: str, base: _Setting) -> Fix:
    """Remove `path`. Loaders then start from the file's folder, so the copy can be moved."""
    start, end = copy.line_span(file, base.line)
    alone = re.fullmatch(r"""\s*["']?path["']?\s*:\s*""", copy.text(file)[start : base.start], re.I)
    whole_line = alone and base.end <= end and not copy.text(file).lstrip().startswith("{")
    splice = Splice(file, start, end) if whole_line else Splice(file, base.start, base.end, '""')
    fix = path_fix(Location(file, base.line), base.value, splice)
    return replace(fix, reason=f"{fix.reason}; only YOLOv5 needs a `path`, and an absolute one")


def _darknet_settings(text: str) -> Iterator[_Setting]:
    for match in _DARKNET_SETTING.finditer(text):
        line = text.count("\n", 0, match.start(2)) + 1
        yield _Setting(match[1].lower(), match[2], line, *match.span(2))


def _yaml_entries(text: str) -> list[tuple[str, yaml.Node, yaml.Node]]:
    """Return each top-level key in lowercase, its node, and the node of its value."""
    root = yaml.compose(text, yaml.BaseLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return [(str(key.value).strip().lower(), key, value) for key, value in pairs]


def _yaml_settings(text: str) -> Iterator[_Setting]:
    """Yield the settings that are one string, and each entry of a split that is a list."""
    for key, _, value in _yaml_entries(text):
        listed = isinstance(value, yaml.SequenceNode) and key in SPLIT_OF_WORD
        for node in value.value if listed else [value]:
            if isinstance(node, yaml.ScalarNode) and node.value:
                start, end = _span(node)
                anchor = _ANCHOR.match(text, start)
                assert anchor is not None
                line = text.count("\n", 0, start) + 1
                yield _Setting(key, node.value, line, anchor.end(), len(text[:end].rstrip()))


def correct_setting(
    file: str, text: str, cause: str, key: str, dataset: Dataset
) -> Iterator[tuple[str, list[Splice]]]:
    """Yield the action and the edits for one finding, if the right value is clear."""
    nodes = [entry[1:] for entry in _yaml_entries(text.expandtabs(1)) if entry[0] == key.lower()]
    if len(nodes) != 1:
        return
    key_node, value = nodes[0]

    def replacing(node: yaml.Node, written: str) -> list[Splice]:
        start, end = _span(node)
        return [Splice(file, start, end, written if end > start else f" {written}")]

    ids = dataset.category_ids
    # With an undeclared class, the list of names may be what is wrong.
    are_all_declared = bool((dataset.objects.label >= 0).all()) and not any(
        finding.rule == "annotation-syntax" for finding in dataset.findings
    )
    if cause == "misspelled-key":
        yield "rename a setting", replacing(key_node, standard_key(key))
    elif cause == "names-as-text" and ids:
        names = json.dumps(dataset.class_names, ensure_ascii=False)
        yield "write the class names into the config", replacing(value, names)
    elif cause == "wrong-nc" and ids and are_all_declared and isinstance(value, yaml.ScalarNode):
        yield "set nc to the number of names", replacing(value, str(len(ids)))
    elif cause == "gap-in-ids" and are_all_declared and ids[-1] - len(ids) < _MAX_UNUSED_IDS:
        yield "name the unused class ids", list(_unused_names(file, value, ids))


def _unused_names(file: str, names: yaml.Node, ids: tuple[int, ...]) -> Iterator[Splice]:
    """Insert a name for each missing id, before the next id that has one."""
    previous = dict(zip(ids, (-1, *ids), strict=False))
    for key, _ in names.value if isinstance(names, yaml.MappingNode) else ():
        start, number = _span(key)[0], int(key.value)
        ending = ", " if getattr(names, "flow_style", False) else "\n" + " " * key.start_mark.column
        unused = range(previous.pop(number, number) + 1, number)
        yield Splice(file, start, start, "".join(f"{n}: unused_{n}{ending}" for n in unused))


def _span(node: yaml.Node) -> tuple[int, int]:
    return node.start_mark.index, node.end_mark.index
