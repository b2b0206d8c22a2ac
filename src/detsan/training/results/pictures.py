"""Drawing the page's pictures as data URLs. An image that is no longer readable gives None."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as rle

from detsan.datasets import load_image
from detsan.datasets.pixels import Pixels
from detsan.drawing import draw_objects
from detsan.errors import DetsanError
from detsan.targets.objects import Flags
from detsan.training.data.samples import Samples
from detsan.training.data.selection import Selection
from detsan.training.evaluation.records import Record
from detsan.training.results.mistakes import Pair

_SIDE = 768
_STRIPE_PX = 8


def draw_sample(samples: Samples, row: int, class_names: Sequence[str]) -> str | None:
    """Draw a training image as the model received it in the first epoch."""
    try:
        image, target = samples.load(row, 0)
    except DetsanError:
        return None
    pixels = (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()
    canvas = _Canvas(pixels, target["ignore"].numpy() if "ignore" in target else None)
    return canvas.draw(
        target["boxes"].tolist(),
        [class_names[label] for label in target["labels"].tolist()],
        target["masks"].numpy() if "masks" in target else (),
    )


def draw_pairs(
    selection: Selection, row: int, pairs: Sequence[Pair], sides: Sequence[str]
) -> list[str | None]:
    """Draw a validation image once per side, "ground_truth" or "detection". Mistakes are red."""
    try:
        canvas = _Canvas(load_image(selection.dataset, row), selection.ignore_region(row))
    except DetsanError:
        return [None] * len(sides)
    pictures: list[str | None] = []
    for side in sides:
        shown = [pair for pair in pairs if getattr(pair, side)]
        records: list[Record] = [getattr(pair, side) for pair in shown]
        picture = canvas.draw(
            [(x, y, x + w, y + h) for x, y, w, h in (record["bbox"] for record in records)],
            [selection.dataset.class_names[record["category_id"]] for record in records],
            (rle.decode(record["segmentation"]) for record in records if "segmentation" in record),
            wrong=[n for n, pair in enumerate(shown) if pair.is_wrong],
            scores=[record["score"] for record in records if "score" in record],
        )
        pictures.append(picture)
    return pictures


class _Canvas:
    """An image resized for the page, its ignore region striped. `draw` takes original pixels."""

    def __init__(self, pixels: Pixels, ignored: Flags | None) -> None:
        original_hw = pixels.shape[:2]
        self._zoom = _SIDE / max(original_hw)
        height, width = (max(1, round(side * self._zoom)) for side in original_hw)
        self._rows, self._columns = (
            ((np.arange(side) + 0.5) * original / side).astype(int)
            for side, original in zip((height, width), original_hw, strict=True)
        )
        resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
        self._pixels = np.array(resized)
        if ignored is not None:
            inside = self._resized(ignored)
            is_light = np.add.outer(range(height), range(width)) // _STRIPE_PX % 2
            self._pixels[inside] = self._pixels[inside] // 2 + 127 * is_light[inside, None]

    def draw(
        self,
        boxes_xyxy: Sequence[Sequence[float]],
        names: Sequence[str],
        masks: Iterable[NDArray[Any]],
        wrong: Sequence[int] = (),
        scores: Sequence[float] = (),
    ) -> str:
        boxes, file = np.array(boxes_xyxy) * self._zoom, io.BytesIO()
        resized = map(self._resized, masks)
        picture = draw_objects(self._pixels, boxes, names, resized, wrong, scores=scores)
        picture.save(file, "JPEG", quality=80, subsampling=0)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _resized(self, plane: NDArray[Any]) -> NDArray[Any]:
        resized: NDArray[Any] = plane[self._rows][:, self._columns]
        return resized
