"""Decides which files from outside a dataset's folder may go into its copy.

A link or a path in an annotation file can lead anywhere, and a copy is often shared. So such a file
is copied only if its place and its content show that it is a part of the dataset.
"""

import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from detsan.datasets.folders import IMAGE_SUFFIXES, stem_of
from detsan.datasets.formats.yolo.config import NAME_FILES
from detsan.datasets.formats.yolo.rows import looks_like_labels
from detsan.datasets.pixels import DEFAULT_CONVERSION, UnreadableImageError
from detsan.datasets.splits import SPLIT_OF_WORD, split_named
from detsan.datasets.text import read_head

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


class Boundary:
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
        is_plain_text = is_class_file(path.name) or is_readme(path.name) or is_list(path.as_posix())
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


def holds_image(path: Path) -> bool:
    """Return whether a file starts like an image, whatever its name."""
    try:
        DEFAULT_CONVERSION.header(path)
    except UnreadableImageError as error:
        return error.may_be_valid
    return True


def is_image_name(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def is_list(file: str) -> bool:
    named_after_split = stem_of(file).lower() in SPLIT_OF_WORD
    return file.lower().endswith(".txt") and (named_after_split or "imagesets/" in file.lower())


def is_class_file(file: str) -> bool:
    name = os.path.basename(file).lower()
    return name in NAME_FILES or name.endswith((".names", ".labels"))


def is_readme(name: str) -> bool:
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
