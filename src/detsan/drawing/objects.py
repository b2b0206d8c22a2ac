"""Draws objects exactly as given, because the invalid ones are the most useful to see."""

import colorsys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

_HIGHLIGHT: Colour = (255, 32, 32)
_MASK_OPACITY = 0.35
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
    pen = _Pen(picture)
    boxes = np.asarray(boxes_xyxy, dtype=float).reshape(-1, 4)
    # Draw highlighted boxes last, so that nothing covers them.
    for row in sorted(range(len(boxes)), key=highlighted.__contains__):
        if np.isfinite(boxes[row]).all():
            label = str(labels[row]) if labels is not None and row < len(labels) else ""
            score = f"{scores[row]:.2f}" if scores is not None and row < len(scores) else ""
            colour = (
                _HIGHLIGHT if row in highlighted else _colour(zlib.crc32(ascii(label).encode()))
            )
            pen.box(boxes[row], zoom, colour, f"{label} {score}".strip(), bold=row in highlighted)
    return picture


def mask_layer(inside: NDArray[np.bool_], row: int, colour: Colour | None = None) -> Image.Image:
    """A translucent picture of a mask with a solid outline. By default its row gives its colour."""
    around = np.pad(inside, 1)
    is_inner = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    layer = Image.new("RGBA", inside.shape[::-1], colour or _colour(row))
    opacity = inside * np.where(is_inner, _MASK_OPACITY, 0.8)
    layer.putalpha(Image.fromarray((255 * opacity).astype(np.uint8)))
    return layer


class _Pen:
    """Draws boxes and captions, with line widths that scale with the image."""

    def __init__(self, picture: Image.Image) -> None:
        self._draw = ImageDraw.Draw(picture)
        self._size = np.array(picture.size)
        self._stroke = max(1, round(max(picture.size) / 500))
        self._font = ImageFont.load_default(max(10, max(picture.size) // 70))

    def box(
        self, box_xyxy: NDArray[Any], zoom: int, colour: Colour, caption: str, *, bold: bool
    ) -> None:
        corners = np.sort(box_xyxy.reshape(2, 2), axis=0).clip(0, self._size / zoom) * zoom
        x1, y1, x2, y2 = np.minimum(corners.round(), self._size - 1).ravel().tolist()
        grown = self._stroke if bold else 0
        outline = (x1 - grown, y1 - grown, x2 + grown, y2 + grown)
        self._draw.rectangle(outline, outline=colour, width=self._stroke + grown)

        _, _, width, height = self._draw.textbbox((1, 0), caption, self._font)
        # With many small objects, captions would hide the image.
        if caption and (bold or width <= 1.5 * (x2 - x1)):
            left, top = max(0, min(x1, self._size[0] - width)), max(0, y1 - height - 1)
            self._draw.rectangle((left, top, left + width, top + height), fill=colour)
            self._draw.text((left + 1, top), caption, fill="black", font=self._font)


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


def _colour(number: int) -> Colour:
    """Give consecutive numbers distant hues, from yellow to violet. Red is for highlights."""
    hue = 0.12 + 0.68 * (number * _GOLDEN_RATIO % 1)
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
    return red, green, blue
