"""Drawing the page's pictures as data URLs. An image that is no longer readable gives None."""

import math
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as rle

from detsan.datasets import PixelConversion, load_image
from detsan.datasets.pixels import Pixels
from detsan.detection.targets.objects import Flags
from detsan.errors import DetsanError
from detsan.pages.drawing import Canvas
from detsan.training.data.samples import Samples
from detsan.training.data.selection import Selection
from detsan.training.results.mistakes import Mistakes, Side

_SIDE = 768
_MAX_MASK_PIXELS = 10**9  # per picture: each mask is decoded at the size of its image


def draw_sample(samples: Samples, row: int, class_names: Sequence[str]) -> str | None:
    """Draw a training image as the model received it in the first epoch."""
    try:
        image, target = samples.load(row, 0)
    except DetsanError:
        return None
    pixels = (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()
    canvas = _canvas(pixels, target["ignore"].numpy() if "ignore" in target else None)
    return canvas.draw(
        target["boxes"].tolist(),
        [class_names[label] for label in target["labels"].tolist()],
        target["masks"].numpy() if "masks" in target else (),
    )


def draw_pairs(
    selection: Selection,
    row: int,
    mistakes: Mistakes,
    sides: Sequence[Side],
    conversion: PixelConversion,
) -> list[str | None]:
    """Draw a validation image once per side. Mistakes are red."""
    try:
        canvas = _canvas(
            load_image(selection.dataset, row, conversion), selection.ignore_region(row)
        )
    except DetsanError:
        return [None] * len(sides)
    pictures: list[str | None] = []
    for side in sides:
        shown, is_wrong = mistakes.shown(row, side)
        has_time = len(shown) * math.prod(selection.size_hw(row)) <= _MAX_MASK_PIXELS
        picture = canvas.draw(
            shown.boxes.tolist(),
            [selection.dataset.class_names[label] for label in shown.labels],
            map(rle.decode, shown.masks if has_time and shown.masks else ()),
            highlight=np.flatnonzero(is_wrong).tolist(),
            scores=[] if shown.scores is None else shown.scores.tolist(),
        )
        pictures.append(picture)
    return pictures


def _canvas(pixels: Pixels, ignored: Flags | None) -> Canvas:
    canvas = Canvas(pixels, _SIDE)
    if ignored is not None:
        canvas.stripe(ignored)
    return canvas
