"""Reads a YOLO dataset's config: a data.yaml, a Darknet .data file, or a file of class names."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import yaml

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, name_of, stem_of
from detsan.datasets.limits import MAX_NESTING, MAX_YAML_ALIASES, MAX_YAML_BYTES
from detsan.datasets.splits import SPLIT_OF_WORD, split_named

SUFFIXES = (".yaml", ".yml", ".data")
NAME_FILES = ("classes.txt", "_classes.txt", "labels.txt", "predefined_classes.txt")

_NAME_SUFFIXES = (".names", ".labels")
_CLASSES_KEY = re.compile(r"""^[ \t{]*["']?(names|nc|classes)["']?\s*[:=]""", re.I | re.MULTILINE)
_SPLIT_KEY = re.compile(r"""^[ \t{]*["']?(train|val|valid|test)["']?\s*[:=]""", re.I | re.MULTILINE)
_USUAL_STEMS = ("data", "dataset", "obj")
_MAX_CLASSES = 1_000_000  # a tiny file could ask for any amount of memory with `nc`
_MAX_KEYPOINTS = 10_000
NO_DATASET = "does not describe a dataset: it has no train, val or names"


@dataclass(frozen=True)
class YoloConfig:
    """The settings of a data.yaml or a .data file. It is empty for a dataset that has neither."""

    path: Path | None = None
    base: str = ""  # data.yaml's `path`
    splits: dict[str, list[str]] = field(default_factory=dict)  # folders or lists, as written
    names: dict[int, str] = field(default_factory=dict)
    names_file: Path | None = None  # if `names` is a path
    keys: tuple[str, ...] = ()  # as written
    settings: dict[str, Any] = field(default_factory=dict)  # by lowercase key; scalars are strings
    error: text.UnreadableFileError | None = None  # why nothing could be read from `path`

    @property
    def for_ultralytics(self) -> bool:
        """Whether this is a readable data.yaml. Darknet finds and reads files in other ways."""
        return bool(self.settings and self.path and self.path.suffix.lower() != ".data")

    @property
    def keypoints(self) -> bool:
        """Whether the numbers after a box are keypoints, not a polygon."""
        return "kpt_shape" in self.settings

    @cached_property
    def keypoint_shape(self) -> tuple[int, int] | None:
        """The number of keypoints and of values for each, if `kpt_shape` is valid."""
        match _whole_numbers(self.settings.get("kpt_shape")):
            case [count, 2 | 3 as width] if 0 < count <= _MAX_KEYPOINTS:
                return count, width
        return None

    def keypoint_names(self, category: int) -> list[str]:
        """Return the names that `kpt_names` gives the keypoints of a class, if any."""
        names = self.settings.get("kpt_names")
        names = names.get(str(category)) if isinstance(names, dict) else names
        return names if isinstance(names, list) and all(map(is_given, names)) else []

    @property
    def flip_order(self) -> tuple[int, ...]:
        """What each keypoint becomes in a mirrored image; empty unless `flip_idx` is valid."""
        order, shape = _whole_numbers(self.settings.get("flip_idx")), self.keypoint_shape
        return tuple(order if shape and max(order, default=0) < len(order) == shape[0] else ())

    def resolve(self, written: str) -> Path | None:
        """Resolve a path as written, or else by its longest ending that exists here."""
        assert self.path is not None
        return next(
            filter(os.path.exists, _candidate_paths(self.path.parent, self.base, written)), None
        )


def find_configs(listing: Listing) -> list[str]:
    """Find the top-most files that give classes and splits. Prefer those with a standard name."""
    heads = {file: text.read_head(listing.root / file) for file in listing.with_suffix(*SUFFIXES)}
    files = [file for file, head in heads.items() if _is_config(file, head)]
    depth = min((file.count("/") for file in files), default=0)
    files = [file for file in files if file.count("/") == depth]
    return [file for file in files if stem_of(file).lower() in _USUAL_STEMS] or files


def _is_config(file: str, head: str) -> bool:
    if not head.strip():
        return stem_of(file).lower() in _USUAL_STEMS  # so that an empty one is reported
    full = len(head) > text.HEAD_BYTES // 4  # a long list of names may come before the splits
    return bool(_CLASSES_KEY.search(head) and (full or _SPLIT_KEY.search(head)))


def read_config(path: Path) -> YoloConfig:
    """Read a config. An unreadable one is returned empty: labels can be found without it."""
    try:
        return _read_config(path)
    except text.UnreadableFileError as error:
        return YoloConfig(error.path, error=error)


def _read_config(path: Path) -> YoloConfig:
    written = _darknet_settings(path) if path.suffix.lower() == ".data" else _yaml_settings(path)
    settings = {key.lower(): value for key, value in written.items()}
    if not settings:
        raise text.UnreadableFileError(path, NO_DATASET)
    splits: dict[str, list[str]] = {}
    for key, value in settings.items():
        entries = value if isinstance(value, list) else [value]
        if split := split_of_key(key):
            splits.setdefault(split, []).extend(as_posix(e) for e in entries if is_given(e))
    base = as_posix(settings["path"]) if is_given(settings.get("path")) else ""
    names_file = _named_file(YoloConfig(path, base), settings.get("names"))
    names = (names_file and _read_names(names_file)) or _names(path, settings)
    return YoloConfig(path, base, splits, names, names_file, tuple(written), settings)


def is_class_file(file: str) -> bool:
    name = name_of(file).lower()
    return name in NAME_FILES or name.endswith(_NAME_SUFFIXES)


def find_names_file(listing: Listing) -> Path | None:
    """Find obj.names, classes.txt or a similar file."""
    files = listing.with_suffix(*_NAME_SUFFIXES)
    files += [file for file in listing.with_suffix(".txt") if name_of(file).lower() in NAME_FILES]
    return listing.root / min(files, key=lambda file: file.count("/")) if files else None


def find_names(listing: Listing) -> dict[int, str]:
    """Read the class names of a dataset with no config, from obj.names, classes.txt or similar."""
    if names_file := find_names_file(listing):
        return _read_names(names_file)
    for file in listing.with_suffix(".yaml", ".yml"):
        if re.search(r"^names\s*:", text.read_head(listing.root / file), re.MULTILINE):
            return read_config(listing.root / file).names
    return {}


def _candidate_paths(folder: Path, base: str, written: str) -> Iterator[Path]:
    """Yield the locations that a path in a config may refer to, most likely first."""
    yield folder / base / written
    yield folder / written
    parts = [part for part in written.split("/") if part not in ("", "..")]
    # Keep the split's name: without it, train/images would match the images of every split.
    last = max((n for n, part in enumerate(parts) if split_named([part])), default=len(parts) - 1)
    # `path` is often relative to a parent folder, or comes from another computer.
    steps = [step for step in base.split("/") if step not in ("", "..")]
    endings = (folder.joinpath(*steps[start:]) for start in reversed(range(len(steps))))
    for start_folder in (folder, *endings, folder / base):
        yield from (start_folder.joinpath(*parts[start:]) for start in range(last + 1))
    yield Path(base, written)
    yield folder / ".." / base / written


def split_of_key(key: str) -> str | None:
    return None if key == "eval" else SPLIT_OF_WORD.get(key)  # Darknet's `eval` names a metric


def is_given(value: Any) -> bool:
    return isinstance(value, str) and value.strip() not in ("", "~", "null", "None")


def _yaml_settings(path: Path) -> dict[str, Any]:
    content = text.read_text(path, MAX_YAML_BYTES).expandtabs(2).replace("\N{NO-BREAK SPACE}", " ")
    try:
        _check_limits(path, content)
        # This loader builds only strings: tags never run, and a class named "no" stays a string.
        settings = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: invalid escapes
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        line = mark.line + 1 if mark else None
        raise text.UnreadableFileError(path, f"is not valid YAML: {problem}", line) from error
    if not isinstance(settings, dict):
        raise text.UnreadableFileError(path, NO_DATASET)
    merged = settings.pop("<<", [])  # this loader leaves merge keys to us
    tables = [settings, *(merged if isinstance(merged, list) else [merged])]
    settings = ChainMap(*(table for table in tables if isinstance(table, dict)))
    return {key.strip(): value for key, value in settings.items()}


def _check_limits(path: Path, content: str) -> None:
    """Reject deep nesting and alias bombs, using the parser's events, before anything is built."""
    depth = aliases = 0
    for event in yaml.parse(content, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_NESTING:
            raise text.UnreadableFileError(
                path, f"is nested deeper than the limit of {MAX_NESTING} levels"
            )
        if aliases > MAX_YAML_ALIASES:
            raise text.UnreadableFileError(path, f"exceeds the limit of {MAX_YAML_ALIASES} aliases")


def _darknet_settings(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in text.numbered_lines(text.read_text(path)))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _named_file(config: YoloConfig, written: Any) -> Path | None:
    file = config.resolve(as_posix(written)) if is_given(written) else None
    return file if file and os.path.isfile(file) else None


def _names(path: Path, settings: dict[str, Any]) -> dict[int, str]:
    names = settings.get("names")
    if isinstance(names, list | dict) and names:
        entries = names if isinstance(names, dict) else dict(enumerate(names))
        for number, name in entries.items():
            if not (re.fullmatch(r"\d{1,9}", str(number)) and isinstance(name, str)):
                raise text.UnreadableFileError(
                    path,
                    "must give `names` as a list of names, or map 0, 1, ... to names; "
                    f"its entry {number} does not",
                )
        return {int(n): normalize("NFC", name or str(n)) for n, name in entries.items()}
    count = whole_number(settings.get("nc") or settings.get("classes")) or 0
    if count > _MAX_CLASSES:
        problem = f"declares {count:,} classes, and the limit is {_MAX_CLASSES:,}"
        raise text.UnreadableFileError(path, problem, cause="too-many-classes")
    return {number: str(number) for number in range(count)}


def whole_number(value: Any) -> int | None:
    """Read a setting such as 3 or 3.0. Return None for anything else."""
    match = re.fullmatch(r"(\d{1,100})(\.0*)?", value) if isinstance(value, str) else None
    return int(match[1]) if match else None


def _whole_numbers(value: Any) -> list[int]:
    """Read a list of whole numbers. Return an empty list for anything else."""
    numbers = list(map(whole_number, value)) if isinstance(value, list) else []
    return [] if None in numbers else [number or 0 for number in numbers]


def _read_names(path: Path) -> dict[int, str]:
    lines = normalize("NFC", text.read_text(path)).split("\n")
    return dict(enumerate(filter(None, map(str.strip, lines))))
