"""How Ultralytics finds the files of a dataset, and which of them it accepts."""

import re
from pathlib import Path

from detsan.datasets.pixels import UnreadableImageError, opened

MIN_IMAGE_SIDE = 10
COORDINATE_RANGE = (-0.01, 1.01)

_SUFFIXES = (".avif", ".bmp", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp")
# The first bytes of JPEG, JPEG 2000 (two kinds), PNG, BMP, TIFF, WebP and AVIF.
_SIGNATURES = re.compile(rb"\xff\xd8|\xff\x4f|....jP|\x89PNG|BM|II|MM|RIFF|....ftyp", re.DOTALL)
_BITS_PER_SAMPLE = 258  # a TIFF tag


def label_path(image: str) -> str:
    """Return the only place where it looks for an image's labels. Paths use forward slashes."""
    moved = "/labels/".join(f"/{image}".rsplit("/images/", 1))[1:]
    return moved.rpartition(".")[0] + ".txt"


def has_image_format(path: Path) -> bool:
    """Return whether it accepts the format of a readable image, whatever the file's name."""
    with open(path, "rb") as file:
        return bool(_SIGNATURES.match(file.read(8)))


def why_skipped(path: Path) -> str:
    """Say why it skips a readable image because of its name or format. Return "" if it does not."""
    if not path.name.lower().endswith(_SUFFIXES):
        return f"Ultralytics does not list {path.name}, because of its suffix"
    if not has_image_format(path):
        return f"{path.name} has the wrong suffix, and Ultralytics refuses its real format"
    return ""


def why_undecodable(path: Path) -> str:
    """Say why it cannot load a readable TIFF. Return "" if it can, or for any other file."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return ""
    try:
        with opened(path) as image:
            bits = max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (8,)))
    except UnreadableImageError:  # it first opens each image with Pillow
        return f"Ultralytics cannot open {path.name}, because of its channels or its data type"
    return f"Ultralytics cannot load {path.name}, which has {bits} bits" if bits > 16 else ""
