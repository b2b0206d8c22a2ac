"""Limits on what a file may ask of the machine. docs/check.md lists them.

Each is far above the size of real datasets.
"""

import threading
from contextlib import AbstractContextManager, nullcontext

from PIL import Image

MEBIBYTE = 1 << 20

MAX_JSON_BYTES = 16_384 * MEBIBYTE  # COCO 2017 has 450 MB
MAX_TEXT_BYTES = 256 * MEBIBYTE  # a list of two million images has about 100 MB
MAX_XML_BYTES = 32 * MEBIBYTE
MAX_YAML_BYTES = 2 * MEBIBYTE  # 20,000 class names take 0.5 MB

MAX_NESTING = 100  # for folders and for YAML
MAX_YAML_ALIASES = 100

MAX_PIXELS = 1 << 30  # 32,768 x 32,768

# A few bytes can describe a huge mask. These keep the work for one object below a second or two.
MAX_MASK_SIDE = 1 << 16  # of an image with painted masks
MAX_MASK_RUNS = 1 << 22
MAX_EMBEDDED_PIXELS = 1 << 26  # of a PNG inside an annotation
MAX_OUTLINE_PIXELS = 1 << 22  # the length of an object's polygons

MAX_DECODED_BYTES = 4096 * MEBIBYTE  # as much as RGBA at the pixel limit
MAX_EXPANSION = 10_000  # deflate expands 1,032 times at most, and 1-bit pixels take a byte each
MAX_SIDE = 1 << 20
MAX_PAGES = 100_000
MAX_LOOSE_PAGES = 1000  # tifffile compares those that are not one stack pair by pair
TOO_MANY_PIXELS = f"it exceeds the limit of {MAX_PIXELS:,} pixels"

_ANY_EXPANSION_BYTES = 256 * MEBIBYTE
_HUGE_BYTES = 128 * MEBIBYTE
_ONE_HUGE_IMAGE = threading.RLock()


class LimitError(ValueError):
    """A file, which may be valid, is past a limit."""


def require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise LimitError(TOO_MANY_PIXELS)
    if max(height, width) > MAX_SIDE:
        raise LimitError(f"it exceeds the limit of {MAX_SIDE:,} pixels per side")


def require_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise LimitError(f"it exceeds the limit of {MAX_PAGES:,} pages")


def require_decodable(decoded_bytes: int, file_bytes: int) -> None:
    """Raise `LimitError` if a file's header asks for more memory than the limits allow."""
    needed = f"its pixels would take {decoded_bytes // MEBIBYTE:,} MiB"
    if decoded_bytes > max(_ANY_EXPANSION_BYTES, MAX_EXPANSION * file_bytes):
        raise LimitError(
            f"{needed}, which exceeds the limit of {MAX_EXPANSION:,} times the file's "
            f"{file_bytes:,} bytes"
        )
    if decoded_bytes > MAX_DECODED_BYTES:
        raise LimitError(
            f"{needed}, which exceeds the limit of {MAX_DECODED_BYTES // MEBIBYTE:,} MiB"
        )


def one_huge_image(decoded_bytes: int) -> AbstractContextManager[object]:
    """Let only one thread at a time work on a huge image."""
    return _ONE_HUGE_IMAGE if decoded_bytes > _HUGE_BYTES else nullcontext()


class _PixelLimit:
    """Replaces Pillow's pixel limit with ours while any thread has an image open.

    Aerial photographs and microscope slides exceed Pillow's limit, which is global to the process.
    """

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._usual: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                Image.MAX_IMAGE_PIXELS = self._usual


OUR_PIXEL_LIMIT = _PixelLimit()
