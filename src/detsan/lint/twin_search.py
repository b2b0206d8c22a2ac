"""Searches a dataset for twins: files that show one picture."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.images.files import UnreadableImageError, reading
from detsan.datasets.images.threads import in_threads
from detsan.datasets.limits import MEBIBYTE
from detsan.lint import near_duplicates
from detsan.lint.near_duplicates import Likeness
from detsan.lint.probes import Probes
from detsan.targets.objects import Integers

Duplicates = dict[int, int]  # from an image to its earlier twin
_Group = tuple[list[int], list[int]]  # earlier images and later ones

_SAMPLE_BYTES = 1024
_ROBOFLOW_NAME = re.compile(r"([^/]+?)\.rf\.[0-9A-Za-z]{8}[^/]*$")
_MAX_SIBLINGS = 50  # Roboflow makes no more from one image, so this is a common name, as image.jpg


class TwinSearch:
    """Finds, for each of the `later` images, a twin among the `earlier` ones.

    Pass the same array twice to search within it. Blank images all look the same, so they do not
    count.
    """

    def __init__(self, dataset: Dataset, probes: Probes) -> None:
        self._path, self._probes = dataset.image_path, probes.of_image
        self._conversion, self._readable = probes.conversion, probes.were_read
        names = {
            row: match[1]
            for row, file in enumerate(dataset.images.file)
            if ".rf." in file and (match := _ROBOFLOW_NAME.search(file))
        }
        uses = Counter(names.values())
        self._source_names = {row: n for row, n in names.items() if uses[n] <= _MAX_SIBLINGS}

    def copies(self, earlier: Integers, later: Integers) -> Duplicates:
        """Find files with identical bytes. Cheap comparisons run first, to narrow the search."""
        groups = [
            (earlier[self._readable[earlier]].tolist(), later[self._readable[later]].tolist())
        ]
        for key in (self._size, self._sample, self._digest):
            groups = [part for group in groups for part in _split_group(group, key)]
        return _to_first(group for group in groups if not self._is_blank(group[0][0]))

    def siblings(self, earlier: Integers, later: Integers) -> Duplicates:
        """Find the images that Roboflow made from one source image, by their names."""
        names = self._source_names
        firsts, seconds = ([n for n in rows.tolist() if n in names] for rows in (earlier, later))
        return _to_first(_split_group((firsts, seconds), names.__getitem__))

    def similar(self, earlier: Integers, later: Integers) -> dict[int, tuple[int, Likeness]]:
        """Find resized or re-encoded copies. Only decoded images have the thumbnails for this."""
        if not self._probes:
            return {}
        is_within = earlier is later
        (earlier, others), (later, queries) = self._thumbnails(earlier), self._thumbnails(later)
        candidates = defaultdict(list)
        for query, other in near_duplicates.near_pairs(queries, None if is_within else others):
            candidates[int(later[query])].append(int(earlier[other]))
        found = in_threads(lambda row: self._first_similar(row, candidates[row]), list(candidates))
        return {row: twin for row, twin in zip(candidates, found, strict=True) if twin}

    def _thumbnails(self, rows: Integers) -> tuple[Integers, near_duplicates.Thumbnails]:
        rows = rows[np.array([bool(self._probes[row].thumbnail) for row in rows], bool)]
        data = b"".join(self._probes[row].thumbnail for row in rows)
        thumbnails = np.frombuffer(data, np.uint8).reshape(-1, near_duplicates.THUMBNAIL_BYTES)
        detailed = near_duplicates.have_detail(thumbnails)
        return rows[detailed], thumbnails[detailed]

    def _first_similar(self, row: int, candidates: list[int]) -> tuple[int, Likeness] | None:
        for twin in candidates:
            with suppress(UnreadableImageError):  # it has changed since it was probed
                paths = self._path(row), self._path(twin)
                if likeness := near_duplicates.likeness(*paths, self._conversion):
                    return twin, likeness
        return None

    def _size(self, row: int) -> Hashable:
        return self._probes[row].file_bytes, self._probes[row].header.stored_hw

    def _sample(self, row: int) -> Hashable:
        with reading(self._path(row)), open(self._path(row), "rb", buffering=0) as file:
            file.seek(self._probes[row].file_bytes // 2)
            return file.read(_SAMPLE_BYTES)

    def _digest(self, row: int) -> Hashable:
        digest = hashlib.sha1(usedforsecurity=False)
        with reading(self._path(row)), open(self._path(row), "rb") as file:
            while block := file.read(MEBIBYTE):
                digest.update(block)
        return digest.digest()

    def _is_blank(self, row: int) -> bool:
        with suppress(UnreadableImageError):
            return near_duplicates.is_blank(self._path(row), self._conversion)
        return False


def _split_group(group: _Group, key: Callable[[int], Hashable]) -> Iterable[_Group]:
    """Divide a group by key, and keep the parts that still pair two different images."""
    parts: dict[Hashable, _Group] = defaultdict(lambda: ([], []))
    key_of = cache(key)  # an image can be on both sides
    for side, rows in enumerate(group):
        for row in rows:
            with suppress(UnreadableImageError):
                parts[key_of(row)][side].append(row)
    return (part for part in parts.values() if all(part) and len({*part[0], *part[1]}) > 1)


def _to_first(groups: Iterable[_Group]) -> Duplicates:
    return {row: firsts[0] for firsts, rows in groups for row in rows if row != firsts[0]}
