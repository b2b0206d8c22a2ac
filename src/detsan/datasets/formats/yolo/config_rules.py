"""Finds the settings of a data.yaml that detsan reads, but Ultralytics refuses."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from detsan.datasets import text
from detsan.datasets.folders import as_posix, name_of
from detsan.datasets.formats.yolo.config import Config, is_given, split_of_key, whole_number
from detsan.findings import Finding, Location, Severity, counted

RULE = "dataset-config"

_KEYS = ("path", "train", "val", "names", "nc", "kpt_shape", "flip_idx")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml accepts more tabs, and is used


def check_config(config: Config, found_splits: set[str]) -> Iterator[Finding]:
    """Check a readable data.yaml. Each finding has a `cause`, and the `key` that it is about."""
    assert config.path is not None
    content = text.read_text(config.path)
    for finding in chain(
        _check_spaces(content),
        _check_keys(config),
        _check_classes(config),
        _check_pose(config),
        _check_paths(config, found_splits & {"train", "val"}),
    ):
        key = finding.evidence["key"]
        found = key and re.search(rf"""(?im)^["']?{re.escape(key)}["']?\s*:""", content)
        line = content.count("\n", 0, found.start()) + 1 if found else None
        yield replace(finding, location=Location(str(config.path), line))


def standard_key(key: str) -> str:
    """Return the spelling that Ultralytics knows: `val` for `valid`, or `names` for `Names`."""
    return split_of_key(key.lower()) or key.lower()


def _finding(
    cause: str, key: str, message: str, help: str, severity: Severity = "warning", rule: str = RULE
) -> Finding:
    return Finding(rule, message, severity, help=help, evidence={"cause": cause, "key": key})


def _check_spaces(content: str) -> Iterator[Finding]:
    is_refused = bool(re.search(r"(?m)^[^#\n:]*:\N{NO-BREAK SPACE}|^ *\N{NO-BREAK SPACE}", content))
    if "\t" in content and not is_refused:
        try:
            yaml.compose(content, _LOADER)
        except yaml.YAMLError:
            is_refused = True
    if is_refused:
        message = "tabs or no-break spaces stand where YAML needs spaces"
        yield _finding("not-spaces", "", message, "Replace them with ordinary spaces.")


def _check_keys(config: Config) -> Iterator[Finding]:
    lacking = [split for split in ("train", "val") if not config.splits.get(split)]
    for split in lacking:
        message = f"there is no `{split}`, which Ultralytics needs to train"
        advice = f"Set images aside, and add a line such as `{split}: images/{split}`."
        yield _finding("missing-split", split, message, advice, "note")
    # An export of one split, as CVAT writes it, is not yet meant for training.
    severity: Severity = "note" if lacking else "warning"
    known = {*config.keys, *(["val"] if "validation" in config.keys else [])}
    for key in config.keys:
        if (standard := standard_key(key)) in _KEYS and standard not in known:
            known.add(standard)
            message = f"Ultralytics does not read the key `{key}`, and finds no `{standard}`"
            advice = f"Rename `{key}` to `{standard}`."
            yield _finding("misspelled-key", key, message, advice, severity)


def _check_classes(config: Config) -> Iterator[Finding]:
    names, nc = config.settings.get("names"), config.settings.get("nc")
    as_list = "Write the names in the file itself, as in `names: [cat, dog]`."
    if is_given(names):
        message = f"`names` is the text {text.quoted(str(names))}, but Ultralytics needs a list"
        yield _finding("names-as-text", "names", message, as_list)
    elif not (isinstance(names, list | dict) and names) and nc is None:
        yield _finding("no-classes", "names", "there is neither `names` nor `nc`", as_list)
    if nc is not None and whole_number(nc) is None:
        advice = "Give the number of classes, or remove `nc` if `names` lists them."
        yield _finding("wrong-nc", "nc", f"`nc` is {nc!r:.40}, not a number of classes", advice)
    elif nc is not None and whole_number(nc) != len(config.names):
        count = len(config.names)
        message = (
            f"`nc` is {nc}, but there {'is' if count == 1 else 'are'} {counted(count, 'name')}"
        )
        advice = f"Set `nc: {count}`, or correct the list of names."
        yield _finding("wrong-nc", "nc", message, advice, "error")
    if gap := [number for number in range(len(config.names)) if number not in config.names][:1]:
        message = f"`names` has no class {gap[0]}, but Ultralytics needs ids from 0, with no gap"
        advice = "Renumber the classes, here and in the label files, or name the unused ids too."
        yield _finding("gap-in-ids", "names", message, advice)


def _check_pose(config: Config) -> Iterator[Finding]:
    if not config.keypoints:
        return
    if not (shape := config.keypoint_shape):
        message = "`kpt_shape` is not a list of the number of keypoints, and 2 or 3"
        advice = "For 17 keypoints with x, y and visibility, write `kpt_shape: [17, 3]`."
        yield _finding("wrong-kpt-shape", "kpt_shape", message, advice, "error")
    elif _has_value(config.settings.get("flip_idx")) and not config.flip_order:
        message = f"`flip_idx` is not a list of {shape[0]} keypoints, from 0 to {shape[0] - 1}"
        advice = "For each keypoint, give the one that it becomes when the image is mirrored."
        yield _finding("wrong-flip-idx", "flip_idx", message, advice, "error")


def _has_value(setting: Any) -> bool:
    return is_given(setting) if isinstance(setting, str) else bool(setting)


def _check_base(file: Path, base: str) -> Iterator[Finding]:
    """Ultralytics takes a relative `path` from its working folder, or from its `datasets_dir`."""
    is_its_name = name_of(base.rstrip("/")) == file.resolve().parent.name
    if not (is_its_name or os.path.isabs(base) or ":" in base):
        message = f"Ultralytics takes `path: {base}` from its working folder, not from {file.name}"
        advice = "Make `path` absolute, or remove it and give each split from this file's folder."
        yield _finding("relative-base", "path", message, advice, "note", "path-not-portable")


def _check_paths(config: Config, splits: set[str]) -> Iterator[Finding]:
    """Report the paths that detsan finds only by searching."""
    assert config.path is not None
    if config.base and not (os.path.isabs(config.base) and os.path.isdir(config.base)):
        yield from _check_base(config.path, config.base)
        return
    start = config.path.parent / config.base
    for key in config.keys:
        value = config.settings[key.lower()]
        entries = value if isinstance(value, list) else [value]
        for written in filter(is_given, entries if standard_key(key) in splits else ()):
            # Ultralytics also tries one path without its "../", which Roboflow's exports rely on.
            tried = {written, written if entries is value else written.removeprefix("../")}
            if any(os.path.exists(start / path) for path in tried) or os.path.isabs(written):
                continue
            if "\\" in written and ":" not in written:
                message = f"the path {text.quoted(written)} has backslashes"
                advice = f"Write {as_posix(written)}."
                yield _finding("backslashes", key, message, advice, "note", "path-not-portable")
            elif ":" not in written:
                message = f"`{key}` is {text.quoted(written)}, which does not exist as written"
                advice = f"Give the path from the folder {start}, spelled exactly."
                yield _finding("wrong-path", key, message, advice)
