"""The rule that no picture is in two splits: as one file, as a copy, or saved again."""

import filecmp
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.pixels import UnreadableImageError, in_threads, opened
from detsan.lint import likeness
from detsan.lint.faults import Fault, Purpose
from detsan.lint.probes import Probes
from detsan.targets import Defect
from detsan.targets.objects import Integers

Twins = dict[int, int]  # an image of the later split, and its like in the earlier one
_Group = tuple[list[int], list[int]]  # images of the earlier split and of the later one

_SAMPLE_BYTES = 1024
_ABOUT_TESTING = "The test score then counts an image that shaped the model or its choice."


def find_leaks(dataset: Dataset, probes: Probes, purpose: Purpose) -> Iterator[Fault]:
    """The rows of a leak are in the later split, in the order train, val, test."""
    wanted = ("train", "val", "test") if purpose == "any" else ("train", "val")
    readable = probes.were_read
    told = np.zeros(len(dataset.images), bool)
    for first, second in combinations([name for name in wanted if name in dataset.splits], 2):
        earlier, later = dataset.splits[first], dataset.splits[second]
        shared = np.isin(later, earlier)
        faults = []
        if purpose == "any":  # training parts these itself, and says so
            listed = later[shared & ~told[later]]
            faults.append(_listed_twice(first, second, listed, wholly=bool(shared.all())))
        if probes.depth != "none":
            search = _Search(dataset, probes)
            suspects = later[~shared & ~told[later] & readable[later]]
            copies, likes = search.run(earlier[readable[earlier]], suspects)
            faults.append(_twin_fault(dataset, first, second, copies, exact=True))
            faults.append(_twin_fault(dataset, first, second, likes, exact=False))
        for fault in faults:
            told[fault.defect.rows] = True
            yield fault


def _listed_twice(first: str, second: str, rows: Integers, wholly: bool) -> Fault:
    subject = f"every image of {second}" if wholly else f"an image of {second}"
    why = _ABOUT_TESTING if second == "test" else ""
    defect = Defect("split-leak", rows, lambda _: f"{subject} is listed in {first} too", why=why)
    if wholly and first == "val":  # how people fill in a test split that they do not have
        defect = replace(defect, severity="note")
    return Fault(defect, "images", left_out=False, one_cause=wholly)


def _twin_fault(dataset: Dataset, first: str, second: str, twins: Twins, exact: bool) -> Fault:
    files, relation = dataset.images.file, "is a copy of" if exact else "shows the same picture as"
    defect = Defect(
        "split-leak",
        np.array(sorted(twins), np.int64),
        lambda row: f"{files[row]} in {second} {relation} {files[twins[row]]} in {first}",
        certainty="proven" if exact else "likely",
        why=_ABOUT_TESTING if second == "test" else "",
    )
    return Fault(defect, "images", left_out=False, twins=twins)


class _Search:
    """Blank images are all alike and teach nothing, so they are no leak."""

    def __init__(self, dataset: Dataset, probes: Probes) -> None:
        self._path, self._probes = dataset.image_path, probes.of_image
        self._decoded = probes.depth == "decode"

    def run(self, earlier: Integers, later: Integers) -> tuple[Twins, Twins]:
        """The exact copies, and the pictures that were saved again."""
        if not self._decoded:
            return self._copies(earlier, later), {}
        (earlier, others), (later, queries) = self._pictures(earlier), self._pictures(later)
        candidates = defaultdict(list)
        for query, other in likeness.near_pairs(queries, others):
            candidates[int(later[query])].append(int(earlier[other]))
        copies, likes = Twins(), Twins()
        matches = in_threads(lambda row: self._match(row, candidates[row]), list(candidates))
        for row, match in zip(candidates, matches, strict=True):
            if match:
                twin, exact = match
                (copies if exact else likes)[row] = twin
        return copies, likes

    def _pictures(self, rows: Integers) -> tuple[Integers, likeness.Thumbnails]:
        rows = rows[np.array([bool(self._probes[row].thumbnail) for row in rows], bool)]
        data = b"".join(self._probes[row].thumbnail for row in rows)
        thumbnails = np.frombuffer(data, np.uint8).reshape(-1, likeness.THUMBNAIL_BYTES)
        shown = ~likeness.are_blank(thumbnails)
        return rows[shown], thumbnails[shown]

    def _match(self, row: int, candidates: list[int]) -> tuple[int, bool] | None:
        with suppress(OSError, UnreadableImageError):  # it has changed since it was probed
            for exact, alike in ((True, _same_bytes), (False, likeness.same_picture)):
                for twin in candidates:
                    if alike(self._path(row), self._path(twin)):
                        return twin, exact
        return None

    def _copies(self, earlier: Integers, later: Integers) -> Twins:
        """Each test is dearer than the last, and is put only to the files that passed that."""
        groups: list[_Group] = [(earlier.tolist(), later.tolist())]
        for key in (self._size, self._sample, self._digest):
            groups = [part for group in groups for part in _divided(group, key)]
        return {
            row: twins[0] for twins, rows in groups if self._shows_much(twins[0]) for row in rows
        }

    def _size(self, row: int) -> Hashable:
        return self._probes[row].file_bytes, self._probes[row].stored_hw

    def _sample(self, row: int) -> Hashable:
        with open(self._path(row), "rb", buffering=0) as file:
            file.seek(self._probes[row].file_bytes // 2)
            return file.read(_SAMPLE_BYTES)

    def _digest(self, row: int) -> Hashable:
        return hashlib.sha1(self._path(row).read_bytes(), usedforsecurity=False).digest()

    def _shows_much(self, row: int) -> bool:
        with suppress(UnreadableImageError), opened(self._path(row)) as image:
            thumbnail = np.frombuffer(likeness.thumbnail(image, 1), np.uint8)
            return not likeness.are_blank(thumbnail[None])[0]
        return False


def _same_bytes(one: Path, other: Path) -> bool:
    return filecmp.cmp(one, other, shallow=False)


def _divided(group: _Group, key: Callable[[int], Hashable]) -> Iterable[_Group]:
    """The parts with one key that still have images on both sides."""
    parts: dict[Hashable, _Group] = defaultdict(lambda: ([], []))
    for side, rows in enumerate(group):
        for row in rows:
            with suppress(OSError):
                parts[key(row)][side].append(row)
    return filter(all, parts.values())
