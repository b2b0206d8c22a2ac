"""Detects two files that show the same picture, even if resized, mirrored or re-encoded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from detsan.datasets.images.files import orientation_of
from detsan.datasets.images.orientation import annotated_size
from detsan.datasets.normalization import Values
from detsan.datasets.pixels import PixelConversion, in_eight_bits
from detsan.targets.objects import Floats

Thumbnails = NDArray[np.uint8]  # (N, THUMBNAIL_BYTES)
Likeness = Literal["same", "mirrored"]

_SIDE = 16
THUMBNAIL_BYTES = _SIDE * _SIDE

# Differences are in grey levels.
_BLANK_RANGE = 2
_THUMBNAIL_MEAN, _THUMBNAIL_MAX = 2.0, 12
_NEAREST = 3
_QUERIES_AT_ONCE = 128

_MAX_COMPARED = 512
_BLUR_PX = (1.0, 3.0, 3.0)  # of Y, Cb and Cr: JPEG keeps colour more coarsely
_MIN_ALLOWED, _MAX_ALLOWED = 6, 24
_MAX_SHARE_OF_RANGE = 0.15

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def thumbnail(image: Values | Image.Image, conversion: PixelConversion) -> bytes:
    """Return a small, upright, greyscale square. This decodes the image."""
    return _shrunk(*_picture(image, conversion), "L", (_SIDE, _SIDE)).tobytes()


def is_blank(path: Path, conversion: PixelConversion) -> bool:
    with conversion.open(path) as stored:
        image, _ = _picture(stored, conversion)
        image.draft("L", (1, 1))
        return bool(np.ptp(np.asarray(in_eight_bits(image, "L"))) <= _BLANK_RANGE)


def have_detail(thumbnails: Thumbnails) -> NDArray[np.bool_]:
    """Flag the thumbnails that have detail. Blank images and fine textures give flat ones."""
    return np.asarray(np.ptp(thumbnails, axis=1) > _BLANK_RANGE)


def near_pairs(queries: Thumbnails, others: Thumbnails | None = None) -> Iterator[tuple[int, int]]:
    """For each query, yield the few others that may show the same picture, nearest first.

    A copy has the same brightness, so a query is compared only with others of similar brightness.
    Without `others`, each query is compared with the queries before it.
    """
    is_among_queries, others = others is None, queries if others is None else others
    brightness, of_others = queries.mean(1), others.mean(1)
    order, other_order = np.argsort(brightness), np.argsort(of_others, kind="stable")
    of_others = of_others[other_order]
    even, odd, lengths = _mirror_parts(others[other_order])
    for start in range(0, len(order), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        span = brightness[rows[[0, -1]]] + (-_THUMBNAIL_MEAN, _THUMBNAIL_MEAN)
        window = slice(*np.searchsorted(of_others, span))
        own_even, own_odd, own_lengths = _mirror_parts(queries[rows])
        # Squared distances, computed in place because the matrix is large.
        distances = lengths[window] - np.abs(own_odd @ odd[window].T)
        distances -= own_even @ even[window].T
        distances += own_lengths[:, None]
        close = distances <= THUMBNAIL_BYTES * (2 * _THUMBNAIL_MEAN) ** 2
        if is_among_queries:
            close &= other_order[window] < rows[:, None]
        for n in np.flatnonzero(close.any(1)):
            near = np.flatnonzero(close[n])
            near = other_order[window][near[np.argsort(distances[n, near], kind="stable")]]
            query = queries[rows[n]].astype(int).reshape(_SIDE, _SIDE)
            both_ways = np.stack([query, query[:, ::-1]]).reshape(2, -1)
            for other in near[:_NEAREST].tolist():
                if np.abs(others[other] - both_ways).max(1).min() <= _THUMBNAIL_MAX:
                    yield int(rows[n]), other


def _mirror_parts(thumbnails: Thumbnails) -> tuple[Floats, Floats, Floats]:
    """Return the sum and difference of the left and mirrored right halves, and the squared norm.

    Mirroring an image only negates the difference. So one product gives the distance to an image or
    to its mirror image, whichever is smaller, at no extra cost.
    """
    pixels = np.arange(THUMBNAIL_BYTES).reshape(_SIDE, _SIDE)
    halves = pixels[:, : _SIDE // 2].ravel(), pixels[:, ::-1][:, : _SIDE // 2].ravel()
    # Small numbers keep float32 exact.
    left, right = (thumbnails.take(half, axis=1) - np.float32(128) for half in halves)
    even, odd = left + right, left - right
    return even, odd, (np.einsum("ij,ij->i", even, even) + np.einsum("ij,ij->i", odd, odd)) / 2


def likeness(one: Path, other: Path, conversion: PixelConversion) -> Likeness | None:
    """Return how two files show the same picture, or None if they do not.

    Small differences everywhere are accepted, because re-encoding causes them. A large difference
    in one place is not, because that is how two frames of a video differ.
    """
    sizes = _upright_size(one, conversion), _upright_size(other, conversion)
    resized = sizes[0] != sizes[1]  # possibly with a low-quality filter
    size = np.minimum(*sizes) / (4 if resized else 2)
    width, height = np.ceil(size * min(1, _MAX_COMPARED / size.max())).astype(int).tolist()
    first, second = (_blurred(path, (width, height), conversion) for path in (one, other))
    limit = min(_MAX_ALLOWED, _MAX_SHARE_OF_RANGE * int(np.ptp(first, axis=(1, 2)).max()))
    views: dict[Likeness, NDArray[np.int16]] = {"same": second, "mirrored": second[:, :, ::-1]}
    for name, view in views.items():
        difference = np.abs(first - view).max(0)
        if (worst := difference.max()) <= limit:
            typical = np.percentile(difference, 90)
            if worst <= _MIN_ALLOWED + (6 if resized else 3) * typical:
                return name
    return None


def _upright_size(path: Path, conversion: PixelConversion) -> tuple[int, int]:
    header = conversion.header(path)
    return annotated_size(header.stored_hw, header.orientation, None)[0][::-1]


def _blurred(
    path: Path, size_wh: tuple[int, int], conversion: PixelConversion
) -> NDArray[np.int16]:
    """Return (3, H, W) YCbCr, blurred to remove the detail that encoders and filters change."""
    with conversion.open(path) as image:
        bands = _shrunk(*_picture(image, conversion), "RGB", size_wh).convert("YCbCr").split()
    pairs = zip(bands, _BLUR_PX, strict=True)
    return np.array([band.filter(ImageFilter.GaussianBlur(px)) for band, px in pairs], np.int16)


def _picture(image: Values | Image.Image, conversion: PixelConversion) -> tuple[Image.Image, int]:
    """Return the chosen channels and their orientation. An ordinary image is not decoded yet."""
    if isinstance(image, np.ndarray):
        return Image.fromarray(conversion.convert_stored(image)), 1
    chosen = Image.fromarray(conversion.convert(image)) if conversion.channels else image
    return chosen, orientation_of(image)


def _shrunk(image: Image.Image, orientation: int, mode: str, size: tuple[int, int]) -> Image.Image:
    width, height = size[::-1] if orientation >= 5 else size
    # A JPEG decoded at reduced size can end inside its last pixel; `box` gives the exact extent.
    _, box = image.draft(mode, (2 * width, 2 * height)) or (None, None)
    small = in_eight_bits(image, mode).resize((width, height), Image.Resampling.BILINEAR, box)
    return small.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else small
