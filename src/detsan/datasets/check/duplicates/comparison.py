"""Decides whether two files show the same picture, even if resized, mirrored or re-encoded.

Only a few pairs are worth comparing in full. Thumbnails tell most images apart. The frames of a
fixed camera all have one thumbnail, so such images also get a sketch, which is large enough to show
a small object that has moved.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from detsan.datasets.images.arrays import QUARTER_TURNS, Values, upright
from detsan.datasets.images.files import orientation_of
from detsan.datasets.pixels import PixelConversion, in_eight_bits
from detsan.detection.arrays import Flags, Floats, Integers

Grays = NDArray[np.uint8]  # (N, side, side) thumbnails or sketches, or one of them
Likeness = Literal["same", "mirrored"]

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
_QUERIES_AT_ONCE = 128

# For the comparison in full:
_BLANK_RANGE = 2
_MAX_COMPARED = 512
_BLUR_PX = (1.0, 3.0, 3.0)  # of Y, Cb and Cr: JPEG keeps color more coarsely
_MIN_ALLOWED, _MAX_ALLOWED = 6, 24
_MAX_SHARE_OF_RANGE = 0.15


class _Pictures(NamedTuple):
    values: NDArray[Any]  # (N, H, W), with an even W
    brightness: Floats  # (N,)


class _Distances(NamedTuple):
    """The squared distances from some queries to some others. Infinite for a pair left out."""

    queries: Integers
    others: Integers
    squares: Floats

    def nearest(self, count: int, max_square: float = np.inf) -> Iterator[tuple[int, Integers]]:
        """Yield each query that has others within `max_square`, and those, nearest first."""
        rows = np.flatnonzero(self.squares.min(1) <= min(max_square, np.finfo("f4").max))
        squares, last = self.squares[rows], min(count, len(self.others)) - 1
        limits = np.partition(squares, last, axis=1)[:, last].clip(max=max_square)
        for query, row, limit in zip(self.queries[rows].tolist(), squares, limits, strict=True):
            near = np.flatnonzero(row <= limit if limit < np.inf else row < limit)
            yield query, self.others[near[np.argsort(row[near], kind="stable")[:count]]]


def find_alike(queries: Grays, others: Grays | None) -> tuple[Flags, Flags]:
    """Flag the queries and the others whose thumbnail is close to one on the opposite side.

    Without `others`, the queries are compared among themselves, and both results are the same.
    """
    of_queries = np.zeros(len(queries), bool)
    of_others = of_queries if others is None else np.zeros(len(others), bool)
    for block in _distances(queries, others, _pictures):
        close = block.squares <= _MAX_SQUARE
        of_queries[block.queries[close.any(1)]] = True
        of_others[block.others[close.any(0)]] = True
    return of_queries, of_others


def nearest_by_thumbnail(queries: Grays, others: Grays | None) -> Iterator[tuple[int, Integers]]:
    """Yield each query with its nearest others. Without `others`, they are earlier queries."""
    for block in _distances(queries, others, _pictures):
        yield from block.nearest(MAX_CANDIDATES, _MAX_SQUARE)


def nearest_by_sketch(queries: Grays, others: Grays | None) -> Iterator[tuple[int, Integers]]:
    """Yield each query with the others whose sketches are nearest."""
    for block in _distances(queries, others, _folded):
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
    patch = np.stack([query[y[0], x[0]], query[:, ::-1][y[1], x[1]]])
    other = others[np.arange(len(others))[:, None, None], y, x]
    edge = np.minimum(np.ptp(patch, axis=(2, 3)), np.ptp(other, axis=(2, 3)))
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


def _pictures(thumbnails: Grays) -> _Pictures:
    return _Pictures(thumbnails, thumbnails.mean((1, 2)))


def _folded(sketches: Grays) -> _Pictures:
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
    return _Pictures(folded, sketches.mean((1, 2)))


def _distances(
    query_grays: Grays, other_grays: Grays | None, as_pictures: Callable[[Grays], _Pictures]
) -> Iterator[_Distances]:
    """Compare each query with the others of about its brightness, mirrored or not.

    Without others, each query is compared with the queries before it.
    """
    queries = as_pictures(query_grays)
    others = queries if other_grays is None else as_pictures(other_grays)
    order, other_order = np.argsort(queries.brightness), others.brightness.argsort(kind="stable")
    of_others = others.brightness[other_order]
    even, odd, lengths = _mirror_parts(others.values[other_order])
    for start in range(0, len(order), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        span = queries.brightness[rows[[0, -1]]] + (-_THUMBNAIL_MEAN, _THUMBNAIL_MEAN)
        window = slice(*np.searchsorted(of_others, span))
        if window.start == window.stop:
            continue
        query_even, query_odd, query_lengths = _mirror_parts(queries.values[rows])
        # Computed in place, because the matrix is large.
        squares = lengths[window] - np.abs(query_odd @ odd[window].T)
        squares -= query_even @ even[window].T
        squares += query_lengths[:, None]
        if other_grays is None:
            np.putmask(squares, other_order[window] >= rows[:, None], np.inf)
        yield _Distances(rows, other_order[window], squares)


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


def thumbnail(
    image: Values | Image.Image, conversion: PixelConversion, side: int = THUMBNAIL_SIDE
) -> bytes:
    """Return a small, upright, grayscale square. This decodes the image."""
    return _shrunk(*_picture(image, conversion), "L", (side, side)).tobytes()


def is_blank(path: Path, conversion: PixelConversion) -> bool:
    with conversion.open(path) as stored:
        image, _ = _picture(stored, conversion)
        image.draft("L", (1, 1))
        return bool(np.ptp(np.asarray(in_eight_bits(image, "L"))) <= _BLANK_RANGE)


def have_detail(thumbnails: Grays) -> NDArray[np.bool_]:
    """Flag the thumbnails that have detail. Blank images and fine textures give flat ones."""
    return np.asarray(np.ptp(thumbnails, axis=(1, 2)) > _BLANK_RANGE)


def compared_size(one_hw: tuple[int, int], other_hw: tuple[int, int]) -> tuple[int, int]:
    """Return the width and height at which to compare images of these sizes."""
    # A resized copy may have been made with a low-quality filter.
    size = np.minimum(one_hw, other_hw) / (2 if one_hw == other_hw else 4)
    height, width = np.ceil(size * min(1, _MAX_COMPARED / size.max())).astype(int).tolist()
    return width, height


def blurred(path: str, size_wh: tuple[int, int], conversion: PixelConversion) -> NDArray[np.uint8]:
    """Return (3, H, W) YCbCr, blurred to remove the detail that encoders and filters change."""
    with conversion.open(path) as image:
        bands = _shrunk(*_picture(image, conversion), "RGB", size_wh).convert("YCbCr").split()
    pairs = zip(bands, _BLUR_PX, strict=True)
    return np.stack([np.asarray(band.filter(ImageFilter.GaussianBlur(px))) for band, px in pairs])


def likeness(one: NDArray[np.uint8], other: NDArray[np.uint8], resized: bool) -> Likeness | None:
    """Return how two `blurred` images show the same picture, or None if they do not.

    Small differences everywhere are accepted, because re-encoding causes them. A large difference
    in one place is not, because that is how two frames of a video differ.
    """
    limit = min(_MAX_ALLOWED, _MAX_SHARE_OF_RANGE * int(np.ptp(one, axis=(1, 2)).max()))
    views: dict[Likeness, NDArray[np.uint8]] = {"same": other, "mirrored": other[:, :, ::-1]}
    for name, view in views.items():
        difference = np.abs(one.astype(np.int16) - view).max(0)
        if (worst := difference.max()) <= limit:
            typical = np.percentile(difference, 90) if worst > _MIN_ALLOWED else 0
            if worst <= _MIN_ALLOWED + (6 if resized else 3) * typical:
                return name
    return None


def _picture(image: Values | Image.Image, conversion: PixelConversion) -> tuple[Image.Image, int]:
    """Return the chosen channels and their orientation. An ordinary image is not decoded yet."""
    if isinstance(image, np.ndarray):
        return Image.fromarray(conversion.convert_stored(image)), 1
    chosen = Image.fromarray(conversion.convert(image)) if conversion.channels else image
    return chosen, orientation_of(image)


def _shrunk(image: Image.Image, orientation: int, mode: str, size: tuple[int, int]) -> Image.Image:
    width, height = size[::-1] if orientation in QUARTER_TURNS else size
    # A JPEG decoded at reduced size can end inside its last pixel; `box` gives the exact extent.
    _, box = image.draft(mode, (2 * width, 2 * height)) or (None, None)
    small = in_eight_bits(image, mode).resize((width, height), Image.Resampling.BILINEAR, box)
    return small if orientation == 1 else Image.fromarray(upright(np.asarray(small), orientation))
