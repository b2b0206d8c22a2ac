"""Makes a data.yaml or Darknet .data file point into the copy, and keeps its comments."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from detsan.datasets import Dataset
from detsan.datasets.fix.edits import Fix, Splice
from detsan.datasets.fix.formats.paths import leads_to, path_fix, relative_to
from detsan.datasets.fix.inventory import OUTSIDE, Inventory
from detsan.datasets.fix.working_copy import WorkingCopy
from detsan.datasets.folders import as_posix, folder_of
from detsan.datasets.formats.yolo.config import is_given, split_of_key
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.findings import Location

_DARKNET_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S.*?)[ \t\r]*$", re.MULTILINE)
_ANCHOR = re.compile(r"(&\S+\s+)?")
_PLAIN_WORD = re.compile(r"[\w./][\w./-]*")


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


def _yaml_settings(text: str) -> Iterator[_Setting]:
    """Yield the settings that are one string, and each entry of a split that is a list."""
    root = yaml.compose(text, yaml.BaseLoader)
    for key_node, value in root.value if isinstance(root, yaml.MappingNode) else ():
        key = str(key_node.value).strip().lower()
        listed = isinstance(value, yaml.SequenceNode) and key in SPLIT_OF_WORD
        for node in value.value if listed else [value]:
            if (
                isinstance(node, yaml.ScalarNode)
                and node.value
                and node.start_mark
                and node.end_mark
            ):
                anchor = _ANCHOR.match(text, node.start_mark.index)
                assert anchor is not None
                end = len(text[: node.end_mark.index].rstrip())
                yield _Setting(key, node.value, node.start_mark.line + 1, anchor.end(), end)
