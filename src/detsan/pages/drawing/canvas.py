"""The pictures of the HTML pages: resized, drawn on, and encoded as data URLs."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from detsan.pages.drawing.objects import draw_objects

_STRIPE_PX = 8
_SHARP_ZOOM = 3  # from here on, single pixels are worth seeing


def data_url(picture: Image.Image) -> str:
    """A JPEG, or a PNG if the picture has transparency."""
    kind, file = "png" if picture.mode == "RGBA" else "jpeg", io.BytesIO()
    picture.save(file, kind, quality=80, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class Canvas:
    """An image whose longer side is resized to `side` before drawing, so thin lines stay visible.

    Its methods take boxes and masks in the original pixels.
    """

    def __init__(self, pixels: NDArray[np.uint8], side: int = 640) -> None:
        self._zoom = side / max(pixels.shape[:2])
        height, width = (max(1, round(length * self._zoom)) for length in pixels.shape[:2])
        method = Image.Resampling["NEAREST" if self._zoom >= _SHARP_ZOOM else "BILINEAR"]
        image = Image.fromarray(pixels).convert("RGB")
        self._pixels = np.array(image.resize((width, height), method))

    def stripe(self, region: ArrayLike) -> None:
        """Mark a region, which is a mask of the image's size."""
        inside = self._resized(region)
        is_light = np.add.outer(*map(np.arange, inside.shape)) // _STRIPE_PX % 2
        self._pixels[inside] = self._pixels[inside] // 2 + 127 * is_light[inside, None]

    def draw(
        self,
        boxes_xyxy: ArrayLike = (),
        labels: Sequence[object] | None = None,
        masks: Iterable[ArrayLike] = (),
        highlight: Iterable[int] = (),
        scores: Sequence[float] = (),
    ) -> str:
        """The data URL of a copy with these objects, which are as in `draw_objects`."""
        boxes, resized = np.asarray(boxes_xyxy, float) * self._zoom, map(self._resized, masks)
        picture = draw_objects(self._pixels, boxes, labels, resized, highlight, scores=scores)
        return data_url(picture)

    def _resized(self, mask: ArrayLike) -> NDArray[Any]:
        plane = np.asarray(mask)
        if plane.ndim != 2 or not plane.size:
            return plane
        rows, columns = (
            np.minimum((np.arange(max(1, round(side * self._zoom))) + 0.5) / self._zoom, side - 1)
            for side in plane.shape
        )
        return np.asarray(plane[rows.astype(int)][:, columns.astype(int)])
