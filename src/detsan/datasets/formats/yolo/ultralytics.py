"""Finds the settings, paths and images that detsan reads, but Ultralytics refuses or misses."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, folder_of, name_of
from detsan.datasets.formats.reading.builder import Builder
from detsan.datasets.formats.yolo.config import YoloConfig, is_given, split_of_key, whole_number
from detsan.datasets.images.files import opened
from detsan.datasets.pixels import UnreadableImageError
from detsan.findings import Finding, Location, Severity, counted

MIN_IMAGE_SIDE = 10
COORDINATE_RANGE = (-0.01, 1.01)

_SUFFIXES = (".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp")
# The first bytes of JPEG, JPEG 2000 (two kinds), PNG, BMP, TIFF, WebP and AVIF.
_SIGNATURES = re.compile(rb"\xff\xd8|\xff\x4f|....jP|\x89PNG|BM|II|MM|RIFF|....ftyp", re.DOTALL)
_BITS_PER_SAMPLE = 258  # a TIFF tag
_RULE = "dataset-config"
_KEYS = ("path", "train", "val", "names", "nc", "kpt_shape", "flip_idx")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # as Ultralytics; it accepts more tabs


def label_path(image: str) -> str:
    """Return the only place where Ultralytics looks for an image's labels, with forward slashes."""
    moved = "/labels/".join(f"/{image}".rsplit("/images/", 1))[1:]
    return moved.rpartition(".")[0] + ".txt"


def has_image_format(path: Path) -> bool:
    """Return whether Ultralytics accepts a readable image's format, whatever the file's name."""
    with open(path, "rb") as file:
        return bool(_SIGNATURES.match(file.read(8)))


def why_skipped(path: Path) -> str:
    """Say why Ultralytics skips a readable image for its name or format, or return ""."""
    if not path.name.lower().endswith(_SUFFIXES):
        return f"Ultralytics does not list {path.name}, because of its suffix"
    if not has_image_format(path):
        return f"{path.name} has the wrong suffix, and Ultralytics refuses its real format"
    return ""


def why_undecodable(path: Path) -> str:
    """Say why Ultralytics cannot load a readable TIFF. Return "" for any other file."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return ""
    try:
        with opened(path) as image:
            bits = max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (8,)))
    except UnreadableImageError:  # it first opens each image with Pillow
        return f"Ultralytics cannot open {path.name}, because of its channels or its data type"
    return f"Ultralytics cannot load {path.name}, which has {bits} bits" if bits > 16 else ""


def check_config(config: YoloConfig, found_splits: set[str]) -> Iterator[Finding]:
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
    cause: str, key: str, message: str, help: str, severity: Severity = "warning", rule: str = _RULE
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
        message = "there are tabs or no-break spaces where YAML needs spaces"
        yield _finding("not-spaces", "", message, "Replace them with ordinary spaces.")


def _check_keys(config: YoloConfig) -> Iterator[Finding]:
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


def _check_classes(config: YoloConfig) -> Iterator[Finding]:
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


def _check_pose(config: YoloConfig) -> Iterator[Finding]:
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
    """Report a relative `path`: Ultralytics starts it at its working folder or `datasets_dir`."""
    is_its_name = name_of(base.rstrip("/")) == file.resolve().parent.name
    if not (is_its_name or os.path.isabs(base) or ":" in base):
        message = f"Ultralytics takes `path: {base}` from its working folder, not from {file.name}"
        advice = "Make `path` absolute, or remove it and give each split from this file's folder."
        yield _finding("relative-base", "path", message, advice, "note", "path-not-portable")


def _check_paths(config: YoloConfig, splits: set[str]) -> Iterator[Finding]:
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


def check_layout(
    builder: Builder,
    config: YoloConfig,
    places: Sequence[tuple[str, str]],
    pairs: Mapping[str, str],
) -> Iterator[Finding]:
    """Check the config's folders and lists, given by split, and each image's label file."""
    folders = {place: split for split, place in places if os.path.isdir(builder.root / place)}
    for folder, split in folders.items():
        prefix = "" if folder == "." else f"{folder}/"
        if split != "test" and not any(image.file.startswith(prefix) for image in builder.images):
            yield Finding(
                "dataset-config",
                f"the {split} images should be in {folder}, which has none",
                help="Put the images there, or correct the path.",
                location=Location(str(config.path)),
            )
    for file in dict.fromkeys(place for _, place in places if place in builder.lists):
        yield from _check_list(builder, file)
    if places:
        yield from _check_label_places(builder, pairs, list(folders))


def _check_label_places(
    builder: Builder, pairs: Mapping[str, str], folders: Sequence[str]
) -> Iterator[Finding]:
    """Yield a finding for each folder with label files that Ultralytics does not read."""
    root = _real(builder.root)
    # Ultralytics resolves the links in a split's folder before it looks for the labels.
    real = {f"{folder}/": f"{_real(builder.root / folder)}/" for folder in folders}
    links = {folder: to for folder, to in real.items() if not _is_same_text(root, folder, to)}
    missed: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    for image, entry in enumerate(builder.images):
        if not (file := pairs.get(entry.file)):
            continue
        link = next(filter(entry.file.startswith, links), "")
        seen = links[link] + entry.file[len(link) :] if link else posixpath.join(root, entry.file)
        expected, actual = label_path(seen), posixpath.join(root, file)
        if expected != actual and os.path.exists(seen) and not _is_same_file(expected, actual):
            missed[folder_of(file)].append((image, expected.removeprefix(f"{root}/"), link))
    for of_folder in missed.values():
        image, expected, link = of_folder[0]
        file = pairs[builder.images[image].file]
        yield Finding(
            "annotation-unreachable",
            f"Ultralytics does not find {counted(len(of_folder), 'label file')}: "
            f"it looks for {expected}, not {file}",
            help=_advice(builder.images[image].file, expected, link),
            location=Location(str(builder.root / file)),
            samples=tuple(builder.sample(image) for image, _, _ in of_folder),
        )


def _check_list(builder: Builder, file: str) -> Iterator[Finding]:
    """Report the first entry of a list that does not lead Ultralytics to its image and labels."""
    path, images = builder.root / file, Listing(builder.root, [i.file for i in builder.images])
    for line, written in enumerate(text.read_text(path).rstrip().split("\n"), 1):
        if not (problem := _entry_problem(written, path.parent)):
            continue
        named = images.named(as_posix(written))
        if any(os.path.exists(builder.root / image) for image in named):  # or it is image-missing
            yield Finding(
                "path-not-portable",
                f"{text.quoted(written)} {problem[1]}",
                problem[0],
                help=f"Write only ./ and the path from the folder of {path.name} on each line.",
                location=Location(str(path), line),
            )
            return


def _entry_problem(written: str, folder: Path) -> tuple[Severity, str] | None:
    if written != written.strip().strip('"'):
        return "warning", "has spaces or quotes around it, so Ultralytics skips it"
    if os.path.isabs(written) or "\\" in written or ":" in written:
        return None  # `Builder.check_paths` judges these
    if written.startswith("./"):
        exists = os.path.exists(os.path.join(folder, written))
        return None if exists else ("warning", "does not exist as written, so Ultralytics skips it")
    if written.startswith("images/") and "/images/" not in written:
        return "warning", "has no /images/ to replace, so Ultralytics finds no labels for it"
    return "note", "is found by Ultralytics only if it starts from the working folder"


def _advice(image: str, expected: str, link: str) -> str:
    move = f"move the file to {expected}, and the others in the same way."
    if link:
        first = f"Ultralytics follows the link in {link} before it looks for labels."
        return f"{first} Use a real folder with a link for each image, or {move}"
    if "/images/" not in f"/{image}":
        return f"Call the two folders images and labels, and update the config. Or {move}"
    return move[0].upper() + move[1:]


def _real(path: Path) -> str:
    return Path(os.path.realpath(path)).as_posix()


def _is_same_text(root: str, folder: str, real: str) -> bool:
    return posixpath.normpath(posixpath.join(root, folder)) == posixpath.normpath(real)


def _is_same_file(one: str, other: str) -> bool:
    """Return whether two names are one file, through a link or because case is ignored."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
