"""Decides which files make up a dataset, and so go into its copy.

A link or a path in an annotation file can lead anywhere, and a copy is often shared. So a file from
outside the dataset's folder is copied only if its place and its content show that it belongs.
"""

import os
import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import filterfalse
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, stem_of
from detsan.datasets.formats.editing.edits import CHANGE_LIST
from detsan.datasets.formats.editing.image_files import holds_image
from detsan.datasets.formats.editing.inventory import Inventory, Placement, absolute
from detsan.datasets.formats.yolo.config import (
    YoloConfig,
    find_configs,
    find_names_file,
    is_class_file,
    read_config,
)
from detsan.datasets.formats.yolo.rows import looks_like_labels
from detsan.datasets.splits import SPLIT_OF_WORD, split_named
from detsan.datasets.text import read_head

_VERSION_CONTROL = (".git", ".hg", ".svn", ".dvc")  # they describe the source, not the copy
_README_OR_LICENSE = re.compile(r"readme|licen[sc]e|copying|citation", re.IGNORECASE)
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
_MAX_SHARD_LENGTH = 3  # caches spread their files over folders such as "3f"
_IMAGE_NAME = "|".join(map(re.escape, IMAGE_SUFFIXES))
# These also match the broken files that `fix` can repair, such as rows with decimal commas.
_ANNOTATIONS = re.compile(
    rf"""\A\s*\Z | <annotation[\s>] | "(images|annotations)"\s*:\s*\[
    | [\s,;][-\d.]+([ \t,;]+[-\d.]+){{3}} | ({_IMAGE_NAME})"?[ \t]*$""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


def take_inventory(given: Path, dataset: Dataset) -> Inventory:
    """List what to copy: all of a given folder, or a given file and the files that it uses."""
    root, is_folder = absolute(dataset.root), os.path.isdir(given)
    config, names = _config_of(given, dataset)
    named = [absolute(place) for place in _named_places(config)]
    used = [absolute(root / f) for f in (*dataset.images.file, *dataset.sources, *dataset.lists)]
    used = [path for path in (*used, *named, *filter(None, [names])) if os.path.isfile(path)]
    configs = [absolute(config.path)] if config and config.path else []
    # A config can name any folder as its root.
    home = given.parent if config and not is_folder else root
    boundary = _Boundary(home, used, [*configs, *_parsed_files(dataset, names)])
    others = _walk(root, boundary) if is_folder else _related_files(dataset, used, root)
    paths = dict.fromkeys([*used, *configs, *others])
    refused = {path for path in paths if not boundary.admits(path)}

    placement = Placement(root, config.path if config else None, set(used) - refused)
    placed = placement.places([*filter(os.path.isdir, named), *paths])
    placed = {place: path for place, path in placed.items() if path not in refused}
    placed.pop(CHANGE_LIST, None)  # from an earlier repair
    files = {place: path for place, path in sorted(placed.items()) if os.path.isfile(path)}
    folders = {place: path for place, path in placed.items() if place not in files}
    inner = {path.parent for path in files.values() if path.is_relative_to(root)}

    named_lists = sorted(filterfalse(_is_image_name, placement.places(named).keys() & files.keys()))
    lists = [] if dataset.format == "coco" else filter(_is_list, files)
    class_files = [file for file, path in files.items() if path == names or is_class_file(file)]
    return Inventory(
        files=files,
        folders=placement.places([root, *sorted(inner)]) | folders,
        config=config,
        entry="" if is_folder else placement.place(given) or "",
        lists=tuple(dict.fromkeys((*named_lists, *lists))),
        named_lists=tuple(named_lists),
        class_files=tuple(class_files if dataset.format == "yolo" else ()),
        placement=placement,
        left_out={placement.place(path) or path.as_posix(): path for path in sorted(refused)},
        placeholders=tuple(placement.places(sorted(refused.intersection(used) - {names}))),
    )


def _config_of(given: Path, dataset: Dataset) -> tuple[YoloConfig | None, Path | None]:
    """Return a YOLO dataset's config, and the file that its class names come from."""
    if dataset.format != "yolo":
        return None, None
    if os.path.isdir(given):
        listing = Listing(given)
        config = next((read_config(given / file) for file in find_configs(listing)), None)
        names = config.names_file if config and config.names else find_names_file(listing)
    else:
        config = read_config(given)
        names = config.names_file
    return config, names and absolute(names)


def _named_places(config: YoloConfig | None) -> Iterator[Path]:
    if config:
        written = (entry for entries in config.splits.values() for entry in entries)
        yield from filter(None, map(config.resolve, written))


def _parsed_files(dataset: Dataset, names: Path | None) -> Iterator[Path]:
    """Yield the files that gave objects or classes, and so are certainly annotations."""
    for source in np.unique(dataset.objects.source).tolist():
        yield absolute(dataset.root / dataset.sources[source])
    if names and os.path.realpath(names).lower().endswith(".txt"):
        yield names


def _related_files(dataset: Dataset, used: list[Path], root: Path) -> Iterator[Path]:
    """Yield the README, license and class files. For YOLO, also all files next to the used ones."""
    in_root = (path for path in root.iterdir() if _is_readme(path.name) or is_class_file(path.name))
    yield from filter(Path.is_file, in_root)
    if dataset.format == "yolo":
        for folder in {path.parent for path in used if root in path.parent.parents}:
            yield from (path for path in folder.iterdir() if path.is_file())


def _walk(
    folder: Path, boundary: "_Boundary", above: frozenset[str] = frozenset()
) -> Iterator[Path]:
    """Yield files and folders, including hidden ones. Links are followed, except to a parent."""
    real = os.path.realpath(folder)
    if real in above or (above and folder.name == "lost+found"):
        return
    yield folder
    if not boundary.admits(folder):
        return
    for path in folder.iterdir():
        if path.name in _VERSION_CONTROL:
            continue
        if os.path.isdir(path):
            yield from _walk(path, boundary, above | {real})
        elif os.path.isfile(path):
            yield path


class _Boundary:
    """The edge of a dataset. All paths are absolute, with their links not yet resolved."""

    def __init__(self, home: Path, used: Collection[Path], parsed: Collection[Path]) -> None:
        """`used` are the files that the reader opened, and `parsed` those that it understood."""
        self._real_folder = cache(os.path.realpath)
        self._home = os.path.join(os.path.realpath(home), "")
        self._used, self._parsed = set(used), set(parsed)
        self._folders = {path.parent for path in used}
        self._ancestors = self._folders.union(*(folder.parents for folder in self._folders))
        self._caches: set[str] = set()  # those that certainly hold the dataset's files
        for path in used:
            store = _cache_of(self._real(path))
            if store and store not in self._caches and (path in self._parsed or holds_image(path)):
                self._caches.add(store)

    def admits(self, path: Path) -> bool:
        """Return whether a file may be copied, or a folder may be searched for such files."""
        if self._is_inside(path) or path in self._parsed:
            return True
        if not os.path.isdir(path):
            return self._is_dataset_file(path)
        return path in self._ancestors or (_is_split(path) and not path.is_symlink())

    def _is_dataset_file(self, path: Path) -> bool:
        real = self._real(path)
        # Any text could be a README or a list of classes, so a link must not disguise its target.
        is_plain_text = (
            is_class_file(path.name) or _is_readme(path.name) or _is_list(path.as_posix())
        )
        if is_plain_text and os.path.basename(real) == path.name:
            return True
        if _cache_of(real) in self._caches:
            return True
        if not (path.parent in self._folders or _is_split(path.parent)):
            return False
        if (suffix := path.suffix.lower()) not in (".txt", ".xml", ".json"):
            return holds_image(path)
        head = read_head(path)
        if suffix == ".txt" and path not in self._used:
            return not head.strip() or looks_like_labels(head)
        return bool(_ANNOTATIONS.search(head))

    def _is_inside(self, path: Path) -> bool:
        return os.path.join(self._real(path), "").startswith(self._home)

    def _real(self, path: Path) -> str:
        if path.is_symlink():
            return os.path.realpath(path)
        return os.path.join(self._real_folder(path.parent), path.name)


def _is_image_name(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def _is_list(file: str) -> bool:
    named_after_split = stem_of(file).lower() in SPLIT_OF_WORD
    return file.lower().endswith(".txt") and (named_after_split or "imagesets/" in file.lower())


def _is_readme(name: str) -> bool:
    return bool(_README_OR_LICENSE.match(name))


def _is_split(folder: Path) -> bool:
    return split_named([folder.name]) is not None


def _cache_of(real: str) -> str | None:
    """Return the cache that holds a file under its hash, as DVC, git-annex and Hugging Face do."""
    folder, name = os.path.split(real)
    if not _CONTENT_HASH.search(name):
        return None
    while (last := os.path.basename(folder)) and (last == name or len(last) <= _MAX_SHARD_LENGTH):
        folder = os.path.dirname(folder)
    return folder
