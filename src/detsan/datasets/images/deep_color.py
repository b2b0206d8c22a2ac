"""Reads and writes color PNG, PPM and JPEG 2000 files with more than 8 bits per channel.

Pillow opens them as 8-bit images, without a warning, and keeps only the top bits. A 12-bit camera
then gives a black picture.
"""

import io
import mmap
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from detsan.datasets.images.arrays import Values
from detsan.datasets.images.failures import missing_codec

_PNG_CHANNELS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}  # by Pillow's raw mode
_JPEG_2000_START = b"\xff\x4f\xff\x51"  # the markers SOC and SIZ
_JPEG_2000_DEPTH_OFFSET = 42  # of the first channel's bit depth, less one


def count_channels(image: Image.Image) -> int:
    """Count the channels of a deep color file that is open but not loaded. Other files give 0."""
    if image.mode not in ("LA", "RGB", "RGBA") or not getattr(image, "tile", None):
        return 0
    arguments = _decoder_arguments(image)
    if image.format == "PNG":
        return _PNG_CHANNELS.get(arguments[0], 0)
    if image.format == "PPM":
        is_deep = isinstance(arguments[-1], int) and arguments[-1] > 255  # the highest value
    else:
        is_deep = image.format == "JPEG2000" and _jpeg_2000_bits(image) > 8
    return len(image.mode) if is_deep else 0


def read(image: Image.Image, path: Path | str) -> Values:
    """Return the (H, W, C) values of a file for which `count_channels` is not 0."""
    if image.format == "PNG":
        return _read_png(image, path)
    if image.format == "PPM":
        return _read_ppm(image, path)
    return np.asarray(_imagecodecs(path, "read").jpeg2k_decode(Path(path).read_bytes()))


def encode(values: Values, format: str | None, path: Path) -> bytes:
    """Return a file of this format, with all 16 bits of the (H, W, C) values."""
    if format == "PPM":
        height, width = values.shape[:2]
        return b"P6 %d %d 65535\n" % (width, height) + values.astype(">u2").tobytes()
    codecs = _imagecodecs(path, "rewrite")
    encoder = codecs.png_encode if format == "PNG" else codecs.jpeg2k_encode
    return bytes(encoder(np.ascontiguousarray(values)))


def _read_png(image: Image.Image, path: Path | str) -> Values:
    """Let Pillow unpack the other bytes of each pixel, so that no other codec is needed."""
    raw_mode = _decoder_arguments(image)[0]
    if raw_mode == "LA;16B":  # all four bytes fit in one RGBA pixel
        return _unpacked(path, "RGBA").view(">u2").astype(np.uint16)
    values = _unpacked(path, raw_mode).astype(np.uint16)
    values <<= 8
    values |= _unpacked(path, raw_mode.replace("16B", "16L"))
    return values


def _unpacked(path: Path | str, raw_mode: str) -> Values:
    image: Any
    with Image.open(path) as image:
        tile = _tile(image)
        fields = (*tile[:3], (raw_mode, *_decoder_arguments(image)[1:]))
        image.tile = [getattr(tile, "_make", tuple)(fields)]  # a named tuple from Pillow 11
        return np.asarray(image)


def _read_ppm(image: Image.Image, path: Path | str) -> Values:
    """Read it as a gray file that is three times as wide, since Pillow keeps 16 bits of those."""
    decoder, _, offset, _ = _tile(image)
    kind = b"P2" if decoder == "ppm_plain" else b"P5"
    header = b"%b %d %d 65535\n" % (kind, 3 * image.width, image.height)
    with Image.open(io.BytesIO(header + Path(path).read_bytes()[offset:])) as gray:
        return np.asarray(gray).astype(np.uint16).reshape(image.height, image.width, 3)


def _jpeg_2000_bits(image: Any) -> int:
    with mmap.mmap(image.fp.fileno(), 0, access=mmap.ACCESS_READ) as file:
        start = file.find(_JPEG_2000_START)
        return (file[start + _JPEG_2000_DEPTH_OFFSET] & 127) + 1 if start >= 0 else 0


def _tile(image: Any) -> Any:
    """Return how Pillow will decode a file: the decoder, the region, the offset and arguments."""
    return image.tile[0]


def _decoder_arguments(image: Image.Image) -> tuple[Any, ...]:
    """A PNG's are its raw mode, and from Pillow 13 a second one if it is interlaced."""
    arguments = _tile(image)[3]
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _imagecodecs(path: Path | str, verb: str) -> ModuleType:
    try:
        import imagecodecs
    except ImportError as error:
        raise missing_codec(path, verb) from error
    return imagecodecs
