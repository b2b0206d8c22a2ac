"""Places each caption next to its box, where it hides no object and no other caption."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from detsan.pages.drawing.fonts import legible

Boxes = NDArray[np.float64]  # (N, 4) as x1, y1, x2, y2, in the picture's pixels

_LUMA = (0.299, 0.587, 0.114)
_MIN_FONT_PX = 12
_MAX_WIDTH_OVER_BOX = 1.5
_MAX_HIDDEN_SHARE = 0.1  # of a box's area, under all captions together


class Captions:
    """Writes on a picture that shows `boxes`. A caption with no free place is left out."""

    def __init__(self, picture: Image.Image, boxes: Boxes) -> None:
        self._draw, self._size = ImageDraw.Draw(picture), picture.size
        self._boxes = boxes + np.array([0, 0, 1, 1])  # an outline includes its last pixel
        self._may_hide = _MAX_HIDDEN_SHARE * (self._boxes[:, 2:] - self._boxes[:, :2]).prod(1)
        self._written: Boxes = np.zeros((0, 4))

    def write(self, row: int, caption: str, colour: tuple[int, int, int], any_width: bool) -> bool:
        """Return whether it was written. It may be far wider than its box only if `any_width`."""
        box_width = self._boxes[row, 2] - self._boxes[row, 0]
        font_px = max(_MIN_FONT_PX, int(min(max(self._size) / 70, box_width / 4)))
        text, font = legible(caption, font_px)
        left, top, right, bottom = font.getbbox(text)
        width, height = right - left + 4, bottom - top + 4
        if not any_width and width > _MAX_WIDTH_OVER_BOX * box_width:
            return False
        if (place := self._take_place(row, width, height)) is None:
            return False
        x, y = place
        ink = "black" if np.dot(colour, _LUMA) > 128 else "white"
        self._draw.rectangle((x, y, x + width - 1, y + height - 1), fill=colour)
        self._draw.text((x + 2 - left, y + 2 - top), text, fill=ink, font=font)
        return True

    def _take_place(self, row: int, width: float, height: float) -> tuple[float, float] | None:
        """Try above the box, below it, inside it, and on each side."""
        x1, y1, x2, y2 = self._boxes[row].tolist()
        for x, y in ((x1, y1 - height), (x1, y2), (x1, y1), (x2, y1), (x1 - width, y1)):
            x, y = max(0, min(x, self._size[0] - width)), max(0, min(y, self._size[1] - height))
            place = np.array([x, y, x + width, y + height])
            hidden = _overlaps(place, self._boxes)
            if (hidden <= self._may_hide).all() and not _overlaps(place, self._written).any():
                self._may_hide -= hidden
                self._written = np.vstack([self._written, place])
                return x, y
        return None


def _overlaps(box: Boxes, others: Boxes) -> Boxes:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    return np.asarray(sides.clip(0).prod(1))
