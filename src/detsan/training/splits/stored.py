"""A run's training and validation images, by name and content, and where they are now."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from detsan.datasets import Dataset, Split
from detsan.datasets.check.cache import FileCache
from detsan.datasets.images.threads import in_threads
from detsan.detection.targets.objects import Integers
from detsan.errors import DetsanError

FORMAT = 1
_BLOCK_BYTES = 2**20


class Entry(NamedTuple):
    file: str  # relative to the dataset's root
    digest: str  # of the file's bytes, by which it is known after a rename or a move
    is_validation: bool


@dataclass(frozen=True)
class RunImages:
    """The rows of a run's images in a dataset, and how they have changed since the run."""

    train: Integers
    validation: Integers
    missing: list[Entry] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)  # by their new names
    changed: list[str] = field(default_factory=list)  # known only by name
    remark: str = ""  # on how the split is known, if the run did not store it


def encode_split(dataset: Dataset, split: Split, missing: Iterable[Entry] = ()) -> str:
    """Return the text of split.json. `missing` images are kept in it, since they may come back."""
    sides: dict[str, dict[str, str]] = {"validation": {}, "train": {}}
    for entry in missing:
        sides["validation" if entry.is_validation else "train"][entry.file] = entry.digest
    for side, rows in (("validation", split.validation), ("train", split.train)):
        files = [dataset.images.file[row] for row in rows]
        sides[side].update(zip(files, _digests(dataset.root, files), strict=True))
    return json.dumps({"format": FORMAT, **sides}, indent=1) + "\n"


def decode_split(text: str | bytes, source: Path) -> list[Entry]:
    try:
        document = json.loads(text)
        return [
            Entry(file, digest, side == "validation")
            for side in ("validation", "train")
            for file, digest in msgspec.convert(document[side], dict[str, str]).items()
        ]
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise DetsanError(f"the split in {source} is corrupt") from error


def locate(entries: list[Entry], dataset: Dataset, *, trust_names: bool) -> RunImages:
    """Find each entry in a dataset: by its name and content, or else by its content alone.

    With `trust_names`, a name alone comes third. It means nothing in another dataset.
    """
    files = list(dataset.images.file)
    digests = _digests(dataset.root, files)
    row_of: dict[Entry, int] = {}
    for by_name, by_content in [(True, True), (False, True), (True, False)][: 2 + trust_names]:
        taken, free = set(row_of.values()), defaultdict(list)
        for row in reversed(range(len(files))):
            if row not in taken:
                free[by_name and files[row], by_content and digests[row]].append(row)
        for entry in entries:
            rows = free[by_name and entry.file, by_content and entry.digest]
            if rows and entry not in row_of:
                row_of[entry] = rows.pop()
    train, validation = (
        np.array(sorted(row for e, row in row_of.items() if e.is_validation == side), np.int64)
        for side in (False, True)
    )
    return RunImages(
        train,
        validation,
        missing=[entry for entry in entries if entry not in row_of],
        renamed=[files[row] for entry, row in row_of.items() if files[row] != entry.file],
        changed=[entry.file for entry, row in row_of.items() if digests[row] != entry.digest],
    )


def _digests(root: Path, files: list[str]) -> list[str]:
    """Hash each file. One that cannot be read gives ""."""

    def digest_of(path: str) -> str:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            if not (digest := cache.get(path, status)) and os.path.isfile(path):
                cache.put(path, status, digest := _hash(path))
            return digest or ""
        return ""

    with FileCache("digests", root, str) as cache:
        return list(in_threads(digest_of, [os.path.join(root, file) for file in files]))


def _hash(path: str) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            content.update(block)
    return content.hexdigest()[:16]
