"""Finds images that are in two splits: the same file, an exact copy or a near duplicate."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.pixels import UnreadableImageError, in_threads
from detsan.lint import near_duplicates
from detsan.lint.faults import Fault, Purpose
from detsan.lint.probes import Probes
from detsan.targets import Defect
from detsan.targets.objects import Integers

Duplicates = dict[int, int]  # from an image in the later split to its duplicate in the earlier one
_Group = tuple[list[int], list[int]]  # images of the earlier split and of the later one

_SAMPLE_BYTES = 1024
_WHY_FOR_TEST = "The test score then includes an image used to train or select the model."


def find_leaks(dataset: Dataset, probes: Probes, purpose: Purpose) -> Iterator[Fault]:
    """Find the leaks. A fault's rows are in the later split, in the order train, val, test."""
    wanted = ("train", "val", "test") if purpose == "any" else ("train", "val")
    search, readable = _Search(dataset, probes), probes.were_read
    reported = np.zeros(len(dataset.images), bool)
    for first, second in combinations([name for name in wanted if name in dataset.splits], 2):
        earlier, later = dataset.splits[first], dataset.splits[second]
        shared = np.isin(later, earlier)
        faults = []
        if purpose == "any":  # training separates these itself, and says so
            listed = later[shared & ~reported[later]]
            faults.append(_listed_twice(first, second, listed, whole_split=bool(shared.all())))
        earlier = earlier[readable[earlier]]
        candidates = later[(readable & ~reported)[later] & ~shared]
        copies = search.copies(earlier, candidates)
        similar = search.similar(earlier, np.setdiff1d(candidates, np.fromiter(copies, np.int64)))
        faults.append(_duplicate_fault(dataset, first, second, copies, exact=True))
        faults.append(_duplicate_fault(dataset, first, second, similar, exact=False))
        for fault in faults:
            reported[fault.defect.rows] = True
            yield fault


def _listed_twice(first: str, second: str, rows: Integers, whole_split: bool) -> Fault:
    subject = f"every image of {second}" if whole_split else f"an image of {second}"
    why = _WHY_FOR_TEST if second == "test" else ""
    defect = Defect("split-leak", rows, lambda _: f"{subject} is listed in {first} too", why=why)
    if whole_split and first == "val":  # a common way to fill in a missing test split
        defect = replace(defect, severity="note")
    return Fault(defect, "images", one_cause=whole_split)


def _duplicate_fault(
    dataset: Dataset, first: str, second: str, duplicate_of: Duplicates, exact: bool
) -> Fault:
    files, relation = dataset.images.file, "is a copy of" if exact else "shows the same picture as"
    defect = Defect(
        "split-leak",
        np.array(sorted(duplicate_of), np.int64),
        lambda row: f"{files[row]} in {second} {relation} {files[duplicate_of[row]]} in {first}",
        certainty="proven" if exact else "likely",
        why=_WHY_FOR_TEST if second == "test" else "",
    )
    return Fault(defect, "images", duplicate_of=duplicate_of)


class _Search:
    """Finds duplicate images. Blank images all look the same, so they do not count."""

    def __init__(self, dataset: Dataset, probes: Probes) -> None:
        self._path, self._probes = dataset.image_path, probes.of_image

    def copies(self, earlier: Integers, later: Integers) -> Duplicates:
        """Find files with identical bytes. Cheap comparisons run first, to narrow the search."""
        groups: list[_Group] = [(earlier.tolist(), later.tolist())]
        for key in (self._size, self._sample, self._digest):
            groups = [part for group in groups for part in _split_group(group, key)]
        not_blank = [(firsts[0], rows) for firsts, rows in groups if not self._is_blank(firsts[0])]
        return {row: duplicate for duplicate, rows in not_blank for row in rows}

    def similar(self, earlier: Integers, later: Integers) -> Duplicates:
        """Find resized or re-encoded copies. Only decoded images have the thumbnails for this."""
        (earlier, others), (later, queries) = self._thumbnails(earlier), self._thumbnails(later)
        candidates = defaultdict(list)
        for query, other in near_duplicates.near_pairs(queries, others):
            candidates[int(later[query])].append(int(earlier[other]))
        found = in_threads(lambda row: self._first_similar(row, candidates[row]), list(candidates))
        return {
            row: duplicate
            for row, duplicate in zip(candidates, found, strict=True)
            if duplicate is not None
        }

    def _thumbnails(self, rows: Integers) -> tuple[Integers, near_duplicates.Thumbnails]:
        rows = rows[np.array([bool(self._probes[row].thumbnail) for row in rows], bool)]
        data = b"".join(self._probes[row].thumbnail for row in rows)
        thumbnails = np.frombuffer(data, np.uint8).reshape(-1, near_duplicates.THUMBNAIL_BYTES)
        detailed = near_duplicates.have_detail(thumbnails)
        return rows[detailed], thumbnails[detailed]

    def _first_similar(self, row: int, candidates: list[int]) -> int | None:
        for duplicate in candidates:
            with suppress(UnreadableImageError):  # it has changed since it was probed
                if near_duplicates.same_picture(self._path(row), self._path(duplicate)):
                    return duplicate
        return None

    def _size(self, row: int) -> Hashable:
        return self._probes[row].file_bytes, self._probes[row].stored_hw

    def _sample(self, row: int) -> Hashable:
        with open(self._path(row), "rb", buffering=0) as file:
            file.seek(self._probes[row].file_bytes // 2)
            return file.read(_SAMPLE_BYTES)

    def _digest(self, row: int) -> Hashable:
        return hashlib.sha1(self._path(row).read_bytes(), usedforsecurity=False).digest()

    def _is_blank(self, row: int) -> bool:
        with suppress(UnreadableImageError):
            return near_duplicates.is_blank(self._path(row))
        return False


def _split_group(group: _Group, key: Callable[[int], Hashable]) -> Iterable[_Group]:
    """Divide a group by key, and keep the parts that still have images from both splits."""
    parts: dict[Hashable, _Group] = defaultdict(lambda: ([], []))
    for side, rows in enumerate(group):
        for row in rows:
            with suppress(OSError):
                parts[key(row)][side].append(row)
    return filter(all, parts.values())
