"""The frames in which predicted boxes may have been left, and the way back from each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detsan.detection.targets.objects import Floats, Integers

_USUAL_SIDES = (*range(128, 1537, 32), 300, 500, 600, 1000, 1333)
_STRIDE = 32
_MAX_SEEN = 8
_TO_ORIGINAL = "Map the boxes back to the original image before scoring them: "


@dataclass(frozen=True)
class Frame:
    """Boxes go back to the ground truth's frame as `(corners - padding) * scale`."""

    state: str  # completes "the boxes ..."
    undone: str  # completes "after ..."
    help: str
    scale: Floats  # (images, 2), for x and y. NaN where it needs a size that is not known
    padding: Floats | None = None
    swaps_axes: bool = False
    cost: float = 0.01  # in mean IoU: of two frames that fit alike, the plainer one wins

    def undo(self, corners: Floats, image: Integers) -> Floats:
        points = corners.reshape(-1, 2, 2)
        points = points[..., ::-1] if self.swaps_axes else points
        points = points if self.padding is None else points - self.padding[image, None]
        return (points * self.scale[image, None]).reshape(-1, 4)


def known_frames(sizes_wh: Floats, seen_hw: Sequence[tuple[int, int]]) -> Iterator[Frame]:
    """Frames that follow from the images' sizes and those of the model's input, if any was seen."""
    ones = np.ones_like(sizes_wh)
    swap = "Reorder them as boxes[:, [1, 0, 3, 2]] before scoring them."
    yield Frame("have y before x", "swapping x and y", swap, ones, swaps_axes=True)
    if np.isnan(sizes_wh).all():
        return
    to_pixels = "Multiply x by each image's width, and y by its height."
    yield Frame("are in 0..1, not in pixels", "scaling them", to_pixels, sizes_wh)
    yield Frame(
        "have y before x, and are in 0..1, not in pixels",
        "swapping x and y and scaling them",
        f"Reorder them as boxes[:, [1, 0, 3, 2]]. {to_pixels}",
        sizes_wh,
        swaps_axes=True,
        cost=0.02,
    )
    to_relative = "Divide x by each image's width, and y by its height."
    yield Frame("are in pixels, not in 0..1", "scaling them", to_relative, 1 / sizes_wh)
    yield Frame(
        "are scaled with the image's width and height swapped",
        "swapping them back",
        "Check the order of the size that the boxes are scaled to: tensors have (height, width), "
        "and Pillow has (width, height).",
        sizes_wh / sizes_wh[:, ::-1],
    )
    yield from _relative_to_letterbox(sizes_wh)
    for height, width in list(dict.fromkeys(seen_hw))[:_MAX_SEEN]:
        yield from _resized(sizes_wh, width, height, cost=0.01)
    for side in _USUAL_SIDES:
        yield from _resized(sizes_wh, side, side, cost=0.02)


def scaled(factor_xy: Floats, sizes_wh: Floats) -> Frame:
    """All boxes are too small by these factors."""
    x, y = factor_xy
    by = f"{x:.3g}" if abs(x / y - 1) < 0.03 else f"{x:.3g} in x and {y:.3g} in y"
    return Frame(
        "are at another scale than the ground truth",
        f"multiplying them by {by}",
        "Put the predictions and the ground truth in the same frame before scoring them. One of "
        "them is probably in the pixels of a resized image, or in 0..1.",
        np.ones_like(sizes_wh) * factor_xy,
        cost=0.05,  # a fitted factor also makes up for the model's own bias
    )


def stretched(size_wh: Any, sizes_wh: Floats, cost: float = 0.06) -> Frame:
    width, height = size_wh
    return Frame(
        f"are in the pixels of an image resized to {width:.0f} x {height:.0f}",
        "scaling them back",
        f"{_TO_ORIGINAL}multiply x by width / {width:.0f}, and y by height / {height:.0f}.",
        sizes_wh / size_wh,
        cost=cost,
    )


def _relative_to_letterbox(sizes_wh: Floats) -> Iterator[Frame]:
    """Boxes in 0..1 of a padded square, which may have been multiplied by the image's size."""
    side = sizes_wh.max(1, keepdims=True).repeat(2, 1)
    for padding in ((side - sizes_wh) / 2, 0):
        for scale in (side, side / sizes_wh):
            yield Frame(
                "are relative to the padded square that the model saw, not to the image",
                "undoing the padding",
                f"{_TO_ORIGINAL}scale them by the longer side, and subtract the padding.",
                scale,
                padding / scale,
                cost=0.015,
            )


def _resized(sizes_wh: Floats, width: int, height: int, cost: float) -> Iterator[Frame]:
    yield stretched((width, height), sizes_wh, cost)
    cost += 0.002  # where all images have one shape, several of these are the same
    fit = (sizes_wh / (width, height)).max(1, keepdims=True).repeat(2, 1)
    divide = "divide them by the factor by which the image was resized."
    state = f"are in the pixels of an image resized to fit {width} x {height}"
    yield Frame(state, "scaling them back", _TO_ORIGINAL + divide, fit, cost=cost)
    spare = ((width, height) - sizes_wh / fit).round()
    for padding, to in ((spare, ""), (spare % _STRIDE, f", padded to a multiple of {_STRIDE}")):
        yield Frame(
            f"are in the pixels of a {width} x {height} letterbox{to}",
            "undoing the letterbox",
            f"{_TO_ORIGINAL}subtract the padding, and then {divide}",
            fit,
            padding / 2,
            cost=cost + 0.002,
        )
    yield Frame(
        "still include the padding of a letterbox",
        "subtracting it",
        f"{_TO_ORIGINAL}subtract the padding before you {divide}",
        np.ones_like(fit),
        spare * fit / 2,
        cost=cost + 0.004,
    )
    shorter = min(width, height)
    yield Frame(
        f"are in the pixels of an image resized to a shorter side of {shorter}",
        "scaling them back",
        _TO_ORIGINAL + divide,
        sizes_wh.min(1, keepdims=True).repeat(2, 1) / shorter,
        cost=cost + 0.002,
    )
