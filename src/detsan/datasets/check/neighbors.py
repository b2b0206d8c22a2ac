"""Finds the nearest small pictures among many, mirrored or not, with matrix products."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detsan.detection.targets.objects import Floats, Integers

_QUERIES_AT_ONCE = 128


class Pictures(NamedTuple):
    values: NDArray[Any]  # (N, H, W), with an even W
    brightness: Floats  # (N,)


class Distances(NamedTuple):
    """The squared distances from some queries to some others. Infinite for a pair left out."""

    queries: Integers
    others: Integers
    squares: Floats

    def nearest(self, count: int, max_square: float = np.inf) -> Iterator[tuple[int, Integers]]:
        """Yield each query that has others within `max_square`, and those, nearest first."""
        rows = np.flatnonzero(self.squares.min(1) <= min(max_square, np.finfo("f4").max))
        squares, last = self.squares[rows], min(count, len(self.others)) - 1
        limits = np.partition(squares, last, axis=1)[:, last].clip(max=max_square)
        for query, own, limit in zip(self.queries[rows].tolist(), squares, limits, strict=True):
            near = np.flatnonzero(own <= limit if limit < np.inf else own < limit)
            yield query, self.others[near[np.argsort(own[near], kind="stable")[:count]]]


def distances(queries: Pictures, others: Pictures | None, tolerance: float) -> Iterator[Distances]:
    """Compare each query with the others whose brightness is within `tolerance`, and a few more.

    Without `others`, each query is compared with the queries before it.
    """
    is_among_queries, others = others is None, queries if others is None else others
    order, other_order = np.argsort(queries.brightness), others.brightness.argsort(kind="stable")
    of_others = others.brightness[other_order]
    even, odd, lengths = _mirror_parts(others.values[other_order])
    for start in range(0, len(order), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        span = queries.brightness[rows[[0, -1]]] + (-tolerance, tolerance)
        window = slice(*np.searchsorted(of_others, span))
        if window.start == window.stop:
            continue
        own_even, own_odd, own_lengths = _mirror_parts(queries.values[rows])
        # Computed in place, because the matrix is large.
        squares = lengths[window] - np.abs(own_odd @ odd[window].T)
        squares -= own_even @ even[window].T
        squares += own_lengths[:, None]
        if is_among_queries:
            np.putmask(squares, other_order[window] >= rows[:, None], np.inf)
        yield Distances(rows, other_order[window], squares)


def _mirror_parts(values: NDArray[Any]) -> tuple[Floats, Floats, Floats]:
    """Return the sum and difference of the left and mirrored right halves, and the squared norm.

    Mirroring an image only negates the difference. So one product gives the distance to an image or
    to its mirror image, whichever is smaller, at no extra cost.
    """
    count, height, width = values.shape
    # Small numbers keep float32 exact.
    middle = np.float32(128 if values.dtype == np.uint8 else 0)
    left, right = (
        view[..., : width // 2].reshape(count, height * width // 2) - middle
        for view in (values, values[..., ::-1])
    )
    even, odd = left + right, left - right
    return even, odd, (np.einsum("ij,ij->i", even, even) + np.einsum("ij,ij->i", odd, odd)) / 2
