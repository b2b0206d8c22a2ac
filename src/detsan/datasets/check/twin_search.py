"""Searches a dataset for twins: files that show one picture."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache

from detsan.datasets import Dataset
from detsan.datasets.check import near_duplicates
from detsan.datasets.check.probes import Probes
from detsan.datasets.check.similar import SimilarImages
from detsan.datasets.images.files import UnreadableImageError, reading
from detsan.datasets.limits import MEBIBYTE
from detsan.detection.targets.objects import Integers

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

    def __init__(self, dataset: Dataset, probes: Probes, similar: SimilarImages) -> None:
        self.similar = similar.find
        self._digest = cache(self._digest_of)  # an image is searched for in several splits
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
        for key in (self._probed, self._sample, self._digest):
            groups = [part for group in groups for part in _split_group(group, key)]
        return _to_first(group for group in groups if not self._is_blank(group[0][0]))

    def siblings(self, earlier: Integers, later: Integers) -> Duplicates:
        """Find the images that Roboflow made from one source image, by their names."""
        names = self._source_names
        firsts, seconds = ([n for n in rows.tolist() if n in names] for rows in (earlier, later))
        return _to_first(_split_group((firsts, seconds), names.__getitem__))

    def _probed(self, row: int) -> Hashable:
        probe = self._probes[row]
        return probe.file_bytes, probe.header.stored_hw, probe.thumbnail

    def _sample(self, row: int) -> Hashable:
        with reading(self._path(row)), open(self._path(row), "rb", buffering=0) as file:
            file.seek(self._probes[row].file_bytes // 2)
            return file.read(_SAMPLE_BYTES)

    def _digest_of(self, row: int) -> Hashable:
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
