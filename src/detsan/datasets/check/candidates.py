"""Chooses the few pairs of images that are worth comparing in full.

Thumbnails tell most images apart. The frames of a fixed camera all have one thumbnail, so such
images also get a sketch, which is large enough to show a small object that has moved.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from detsan.datasets.check.neighbors import Pictures, distances
from detsan.detection.targets.objects import Flags, Integers

Grays = NDArray[np.uint8]  # (N, side, side) thumbnails or sketches, or one of them

THUMBNAIL_SIDE, SKETCH_SIDE = 16, 64
MAX_CANDIDATES = 3

# Differences are in gray levels.
_THUMBNAIL_MEAN, _THUMBNAIL_MAX = 2.0, 12
_MAX_SQUARE = (THUMBNAIL_SIDE * 2 * _THUMBNAIL_MEAN) ** 2
# What re-encoding may change in one pixel of a sketch. A poor resizing filter drops thin lines.
_SKETCH_MAX, _NOISY_SKETCH_MAX, _RESIZED_SKETCH_MAX = 6, 20, 32
_NOISE, _NOISY_SHARE = 2, 0.01  # a pair is noisy if this share of its pixels differ this much
_TIMES_MEAN, _MAX_MEAN, _SHARE_OF_EDGE = 4, 4, 0.4
_NEAREST_SKETCHES = 8
_FOLDED_ROWS = 4


def find_alike(queries: Grays, others: Grays | None) -> tuple[Flags, Flags]:
    """Flag the queries and the others whose thumbnail is close to one on the opposite side.

    Without `others`, the queries are compared among themselves, and both results are the same.
    """
    of_queries = np.zeros(len(queries), bool)
    of_others = of_queries if others is None else np.zeros(len(others), bool)
    for block in distances(_pictures(queries), _pictures_or_none(others), _THUMBNAIL_MEAN):
        close = block.squares <= _MAX_SQUARE
        of_queries[block.queries[close.any(1)]] = True
        of_others[block.others[close.any(0)]] = True
    return of_queries, of_others


def nearest_by_thumbnail(queries: Grays, others: Grays | None) -> Iterator[tuple[int, Integers]]:
    """Yield each query with its nearest others. Without `others`, they are earlier queries."""
    for block in distances(_pictures(queries), _pictures_or_none(others), _THUMBNAIL_MEAN):
        yield from block.nearest(MAX_CANDIDATES, _MAX_SQUARE)


def nearest_by_sketch(queries: Grays, others: Grays | None) -> Iterator[tuple[int, Integers]]:
    """Like `nearest_by_thumbnail`, for sketches."""
    for block in distances(
        _folded(queries), None if others is None else _folded(others), _THUMBNAIL_MEAN
    ):
        yield from block.nearest(_NEAREST_SKETCHES)


def thumbnails_agree(query: Grays, others: Grays) -> Flags:
    """Flag the thumbnails that differ little everywhere from the query or its mirror image."""
    return np.asarray(_differences(query, others).max((2, 3)).min(0) <= _THUMBNAIL_MAX)


def sketches_agree(query: Grays, others: Grays, is_resized: Flags, is_aligned: Flags) -> Flags:
    """Flag the sketches whose largest difference from the query could come from re-encoding.

    Noise everywhere allows a larger difference. So does an edge that both sketches have there,
    unless the two are aligned: shrunk in the same way, and not mirrored.
    """
    differences = _differences(query, others).reshape(2, len(others), -1)
    y, x = np.divmod(differences.argmax(2)[..., None, None], SKETCH_SIDE)
    steps = np.arange(-1, 2)
    y, x = (y + steps[:, None]).clip(0, SKETCH_SIDE - 1), (x + steps).clip(0, SKETCH_SIDE - 1)
    own = np.stack([query[y[0], x[0]], query[:, ::-1][y[1], x[1]]])
    other = others[np.arange(len(others))[:, None, None], y, x]
    edge = np.minimum(np.ptp(own, axis=(2, 3)), np.ptp(other, axis=(2, 3)))
    edge[0, is_aligned] = 0
    mean = (differences.sum(2, np.int32) / SKETCH_SIDE**2).clip(max=_MAX_MEAN)
    is_noisy = (differences >= _NOISE).sum(2, np.int16) > _NOISY_SHARE * SKETCH_SIDE**2
    least = np.where(is_noisy, _NOISY_SKETCH_MAX, _SKETCH_MAX)
    least[:, is_resized] = _RESIZED_SKETCH_MAX
    allowed = least + _TIMES_MEAN * mean + _SHARE_OF_EDGE * edge
    return np.asarray((differences.max(2) <= allowed).any(0))


def _differences(query: Grays, others: Grays) -> Grays:
    """Return (2, N, H, W): from the query, and from its mirror image."""
    views = np.stack([query, query[:, ::-1]])[:, None]
    return np.asarray(np.maximum(views, others) - np.minimum(views, others))


def _pictures(thumbnails: Grays) -> Pictures:
    return Pictures(thumbnails, thumbnails.mean((1, 2)))


def _pictures_or_none(thumbnails: Grays | None) -> Pictures | None:
    return None if thumbnails is None else _pictures(thumbnails)


def _folded(sketches: Grays) -> Pictures:
    """Add up each sketch's rows, with random signs, until it has the size of a thumbnail.

    That keeps distances nearly as they are, and unlike shrinking, it does not fade a small object.
    """
    signs = np.random.RandomState(0).choice(
        np.array([-1, 1], np.int16), (SKETCH_SIDE, SKETCH_SIDE // 2)
    )
    signs = np.hstack([signs, signs[:, ::-1]])  # so that mirroring commutes with folding
    folded = np.zeros((len(sketches), _FOLDED_ROWS, SKETCH_SIDE), np.int16)
    for top in range(0, SKETCH_SIDE, _FOLDED_ROWS):
        rows = slice(top, top + _FOLDED_ROWS)
        folded += (sketches[:, rows] - np.int16(128)) * signs[rows]
    return Pictures(folded, sketches.mean((1, 2)))
