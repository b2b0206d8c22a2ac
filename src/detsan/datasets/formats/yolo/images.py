"""Gives an image a suffix and a format that Ultralytics accepts."""

from functools import partial
from pathlib import Path

from PIL import Image

from detsan.datasets.formats.editing.image_files import Replacement, encoded
from detsan.datasets.formats.yolo.ultralytics import has_image_format, why_skipped, why_undecodable
from detsan.datasets.images.files import opened
from detsan.datasets.pixels import read_pixels

_SUFFIX_OF_FORMAT = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}


_PNG_MODES = {mode: mode for mode in ("1", "L", "LA", "P", "RGBA", "I;16")} | {"I": "I;16"}


def exact_replacement(source: Path) -> Replacement | None:
    """Return a file with the same pixels, if a readable image has the wrong suffix or format."""
    if not (reason := why_skipped(source)):
        return None
    with opened(source) as image:
        if not has_image_format(source):
            as_png = Replacement("save an image as PNG", reason, ".png", partial(_as_png, source))
            return as_png if _fits_png(image) else None
        suffix = _SUFFIX_OF_FORMAT.get(str(image.format), f".{image.format}".lower())
    return Replacement("change an image's suffix", reason, suffix, source.read_bytes)


def eight_bit_replacement(source: Path) -> Replacement | None:
    """Return what `detsan train` reads of an image, if Ultralytics cannot load it."""
    if not (reason := why_undecodable(source) or why_skipped(source)):
        return None
    action = "reduce an image to one plane of 8-bit RGB"
    return Replacement(
        action, reason, ".png", lambda: encoded(Image.fromarray(read_pixels(source)), "PNG")
    )


def _fits_png(image: Image.Image) -> bool:
    """Return whether a PNG keeps every value. It would lose frames, floats or a PPM's 16 bits."""
    decoders = [tile[0] for tile in getattr(image, "tile", ())]  # "raw" if no value is rescaled
    is_scaled = image.mode == "RGB" and any(name.startswith("ppm") for name in decoders)
    return not (is_scaled or image.mode == "F" or getattr(image, "is_animated", False))


def _as_png(source: Path) -> bytes:
    with opened(source) as image:
        return encoded(image.convert(_PNG_MODES.get(image.mode, "RGB")), "PNG")
