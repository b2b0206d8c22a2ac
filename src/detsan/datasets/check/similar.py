"""Finds resized or re-encoded copies among a dataset's images, and caches what it decodes."""

import os
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.check import candidates, near_duplicates
from detsan.datasets.check.cache import FileCache
from detsan.datasets.check.candidates import SKETCH_SIDE, THUMBNAIL_SIDE, Grays
from detsan.datasets.check.near_duplicates import Likeness
from detsan.datasets.check.probes import Probes, cache_name
from detsan.datasets.images.files import UnreadableImageError, reading
from detsan.datasets.images.orientation import annotated_size
from detsan.datasets.images.threads import in_threads
from detsan.detection.targets.objects import Flags, Integers

Candidates = dict[int, list[int]]  # from an image to those that may be its twin, nearest first

_KEPT_PICTURES = 64  # of up to 800 kB each


class SimilarImages:
    """A context manager, which saves its caches on exit."""

    def __init__(self, dataset: Dataset, probes: Probes) -> None:
        self._dataset, self._probes, self._conversion = dataset, probes.of_image, probes.conversion
        self._sketches = FileCache(cache_name("sketches", self._conversion), dataset.root, bytes)
        self._verdicts = FileCache(
            cache_name("pairs", self._conversion), dataset.root, dict[bytes, Likeness | None]
        )
        blurred = partial(near_duplicates.blurred, conversion=self._conversion)
        self._blurred = lru_cache(_KEPT_PICTURES)(blurred)

    def __enter__(self) -> "SimilarImages":
        return self

    def __exit__(self, *_: object) -> None:
        self._sketches.save()
        self._verdicts.save()

    def find(self, earlier: Integers, later: Integers) -> dict[int, tuple[int, Likeness]]:
        """Find a twin among `earlier` for each of `later`. Pass one array twice to search in it."""
        if not self._probes:
            return {}
        # An older run finds its held-out split again from its twins, so they must not change.
        choose = self._by_thumbnail if self._conversion.is_outdated else self._by_sketch
        chosen = choose(
            self._detailed(later), None if earlier is later else self._detailed(earlier)
        )
        rows = sorted(chosen, key=chosen.__getitem__)  # so that a common twin is decoded once
        found = in_threads(lambda row: self._first_twin(row, chosen[row]), rows)
        return {row: twin for row, twin in zip(rows, found, strict=True) if twin}

    def _detailed(self, rows: Integers) -> Integers:
        rows = rows[np.array([bool(self._probes[row].thumbnail) for row in rows], bool)]
        return np.compress(near_duplicates.have_detail(self._thumbnails(rows)), rows)

    def _thumbnails(self, rows: Integers) -> Grays:
        return _stacked([self._probes[row].thumbnail for row in rows], THUMBNAIL_SIDE)

    def _by_thumbnail(self, queries: Integers, others: Integers | None) -> Candidates:
        thumbnails = None if others is None else self._thumbnails(others)
        pool, chosen = queries if others is None else others, {}
        for query, near in candidates.nearest_by_thumbnail(self._thumbnails(queries), thumbnails):
            row = int(queries[query])
            if len(twins := pool[near][self._thumbnails_agree(row, pool[near])]):
                chosen[row] = twins.tolist()
        return chosen

    def _by_sketch(self, queries: Integers, others: Integers | None) -> Candidates:
        thumbnails = None if others is None else self._thumbnails(others)
        alike = candidates.find_alike(self._thumbnails(queries), thumbnails)
        queries, own = self._sketched(queries[alike[0]])
        pool, sketches = (queries, own) if others is None else self._sketched(others[alike[1]])
        chosen = {}
        for query, near in candidates.nearest_by_sketch(own, None if others is None else sketches):
            row = int(queries[query])
            agree = self._sketches_agree(row, pool[near], own[query], sketches[near])
            if agree.any() and (agree := agree & self._thumbnails_agree(row, pool[near])).any():
                chosen[row] = pool[near[agree]][: candidates.MAX_CANDIDATES].tolist()
        return chosen

    def _sketches_agree(self, row: int, others: Integers, own: Grays, sketches: Grays) -> Flags:
        rows = [row, *others.tolist()]
        sizes = np.array([self._size_hw(image) for image in rows])
        is_resized = (sizes[1:] != sizes[0]).any(1)
        kinds = [(self._probes[image].header, self._probes[image].is_jpeg) for image in rows]
        is_aligned = np.array([kind == kinds[0] for kind in kinds[1:]])
        # The sketch of a small image is not smoothed enough to judge a resized copy.
        is_small = is_resized & (np.minimum(sizes[1:], sizes[0]).min(1) < 2 * SKETCH_SIDE)
        return np.asarray(
            is_small | candidates.sketches_agree(own, sketches, is_resized, is_aligned)
        )

    def _thumbnails_agree(self, row: int, others: Integers) -> Flags:
        own = self._thumbnails(np.array([row]))[0]
        return candidates.thumbnails_agree(own, self._thumbnails(others))

    def _sketched(self, rows: Integers) -> tuple[Integers, Grays]:
        """Return the rows that can still be read, and their sketches."""
        sketches = list(in_threads(self._sketch, rows.tolist()))
        return rows[np.array(list(map(bool, sketches)), bool)], _stacked(sketches, SKETCH_SIDE)

    def _sketch(self, row: int) -> bytes:
        with suppress(UnreadableImageError):  # it has changed since it was probed
            path, status = self._file(row)
            if not (sketch := self._sketches.get(path, status)):
                with self._conversion.open(path) as image:
                    sketch = near_duplicates.thumbnail(image, self._conversion, SKETCH_SIDE)
                self._sketches.put(path, status, sketch)
            return sketch
        return b""

    def _first_twin(self, row: int, twins: list[int]) -> tuple[int, Likeness] | None:
        for twin in twins:
            with suppress(UnreadableImageError):
                if likeness := self._likeness(row, twin):
                    return twin, likeness
        return None

    def _likeness(self, row: int, twin: int) -> Likeness | None:
        (path, status), (twin_path, twin_status) = self._file(row), self._file(twin)
        known = self._verdicts.get(path, status) or {}
        key = self._verdicts.version(twin_path, twin_status)
        if key not in known:
            sizes_hw = self._size_hw(row), self._size_hw(twin)
            size_wh = near_duplicates.compared_size(*sizes_hw)
            pictures = self._blurred(path, size_wh), self._blurred(twin_path, size_wh)
            known[key] = near_duplicates.likeness(*pictures, sizes_hw[0] != sizes_hw[1])
            self._verdicts.put(path, status, known)
        return known[key]

    def _file(self, row: int) -> tuple[str, os.stat_result]:
        path = os.path.join(self._dataset.root, self._dataset.images.file[row])
        with reading(path):
            return path, os.stat(path)

    def _size_hw(self, row: int) -> tuple[int, int]:
        header = self._probes[row].header
        return annotated_size(header.stored_hw, header.orientation, None)[0]


def _stacked(squares: list[bytes], side: int) -> Grays:
    return np.frombuffer(b"".join(squares), np.uint8).reshape(-1, side, side)
