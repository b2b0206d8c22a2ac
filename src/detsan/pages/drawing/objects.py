"""Draws objects exactly as given, because the invalid ones are the most useful to see."""

import colorsys
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from detsan.pages.drawing.captions import Boxes, Captions

Colour = tuple[int, int, int]

_HIGHLIGHT: Colour = (255, 32, 32)
_MASK_OPACITY = 0.35
_MAX_CAPTIONS = 1000
_MAX_CAPTIONS_TIMES_BOXES = 2_000_000  # each caption is tested against every box
_GOLDEN_RATIO = 0.618034


def draw_objects(
    image: NDArray[np.uint8],
    boxes_xyxy: ArrayLike,
    labels: Sequence[object] | NDArray[Any] | None = None,
    masks: Iterable[ArrayLike] | None = None,
    highlight: Iterable[int] | None = None,
    *,
    scores: Sequence[float] | NDArray[Any] | None = None,
    min_side: int = 0,
) -> Image.Image:
    """Return a new RGB copy of `image`, (H, W) or (H, W, C), with its objects drawn on it.

    Boxes are (N, 4) in pixels. A box that is not finite is skipped, an inverted one is drawn with
    its corners sorted, and one outside the image is drawn on the nearest edge. Masks of any number
    and size are drawn from the top left corner; any value above zero is foreground.

    `highlight` lists the rows to draw in red, which nothing else uses. An image whose longer side
    is under `min_side` is enlarged by an integer factor, so that captions fit.
    """
    pixels = np.array(Image.fromarray(_squeeze_channel(image)).convert("RGB"))
    highlighted = set() if highlight is None else {int(row) for row in highlight}
    for row, mask in enumerate(() if masks is None else masks):
        _tint(pixels, np.asarray(mask), _HIGHLIGHT if row in highlighted else _colour(row))

    zoom = max(1, -(-min_side // max(*pixels.shape[:2], 1)))
    picture = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    boxes = np.asarray(boxes_xyxy, dtype=float).reshape(-1, 4)
    rows = np.flatnonzero(np.isfinite(boxes).all(1)).tolist()
    size = np.array(picture.size)
    corners = np.sort(boxes[rows].reshape(-1, 2, 2), axis=1).clip(0, size / zoom) * zoom
    marks = [
        _Mark(
            str(labels[row]) if labels is not None and row < len(labels) else "",
            f"{scores[row]:.2f}" if scores is not None and row < len(scores) else "",
            row in highlighted,
        )
        for row in rows
    ]
    outlines = _draw_boxes(picture, np.minimum(corners.round(), size - 1).reshape(-1, 4), marks)
    _write_captions(Captions(picture, outlines), marks)
    return picture


def mask_layer(inside: NDArray[np.bool_], row: int, colour: Colour | None = None) -> Image.Image:
    """A translucent picture of a mask with a solid outline. By default its row gives its colour."""
    around = np.pad(inside, 1)
    is_inner = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    layer = Image.new("RGBA", inside.shape[::-1], colour or _colour(row))
    opacity = inside * np.where(is_inner, _MASK_OPACITY, 0.8)
    layer.putalpha(Image.fromarray((255 * opacity).astype(np.uint8)))
    return layer


class _Mark(NamedTuple):
    label: str
    score: str
    is_highlighted: bool

    @property
    def colour(self) -> Colour:
        if self.is_highlighted:
            return _HIGHLIGHT
        return _colour(zlib.crc32(ascii(self.label).encode()))


def _draw_boxes(picture: Image.Image, boxes: Boxes, marks: list[_Mark]) -> Boxes:
    """Return the outer edges of the lines. They thicken outwards, and are thin on small boxes."""
    draw, sides = ImageDraw.Draw(picture), (boxes[:, 2:] - boxes[:, :2]).min(1)
    strokes = np.minimum(max(picture.size) / 500, sides / 10).round().clip(1).astype(int)
    strokes *= np.array([1 + mark.is_highlighted for mark in marks], int)
    outlines: Boxes = boxes + np.outer(strokes - 1, [-1, -1, 1, 1])
    # Draw highlighted boxes last, so that nothing covers them.
    for n in sorted(range(len(marks)), key=lambda n: marks[n].is_highlighted):
        draw.rectangle(outlines[n].tolist(), outline=marks[n].colour, width=int(strokes[n]))
    return outlines


def _write_captions(captions: Captions, marks: list[_Mark]) -> None:
    """Caption the wide boxes, the highlighted ones, and one per class to explain its colour."""
    named, count = set(), min(_MAX_CAPTIONS, _MAX_CAPTIONS_TIMES_BOXES // max(len(marks), 1) + 1)
    for n in sorted(range(len(marks)), key=lambda n: not marks[n].is_highlighted)[:count]:
        mark = marks[n]
        caption, kind = f"{mark.label} {mark.score}".strip(), (mark.label, mark.is_highlighted)
        any_width = mark.is_highlighted or kind not in named
        if caption and captions.write(n, caption, mark.colour, any_width):
            named.add(kind)


def _squeeze_channel(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image


def _tint(pixels: NDArray[np.uint8], mask: NDArray[Any], colour: Colour) -> None:
    if mask.ndim == 3 and len(mask) == 1:  # torchvision's detections are (1, H, W)
        mask = mask[0]
    if mask.ndim != 2:
        return
    inside = mask[: pixels.shape[0], : pixels.shape[1]] > 0
    region = pixels[: inside.shape[0], : inside.shape[1]]
    region[inside] = (1 - _MASK_OPACITY) * region[inside] + _MASK_OPACITY * np.array(colour)


@lru_cache(1024)
def _colour(number: int) -> Colour:
    """Give consecutive numbers distant hues, from yellow to violet. Red is for highlights."""
    hue = 0.12 + 0.68 * (number * _GOLDEN_RATIO % 1)
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
    return red, green, blue
