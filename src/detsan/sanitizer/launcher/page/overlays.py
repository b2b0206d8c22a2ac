"""Placing boxes and masks over a picture, in percent of its width and height."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detsan.detection.targets.objects import Floats
from detsan.pages.drawing import data_url
from detsan.pages.drawing.objects import mask_layer
from detsan.sanitizer.runtime.previews import Annotations

_MARGIN = 2.5  # percent: a box that leaves the picture is drawn this far past its edge
_PREDICTED = (255, 176, 32)  # as in page.html


@dataclass
class Box:
    place: list[float]  # left, top, width and height
    label: str
    score: float | None
    tooltip: str
    is_faulty: bool


@dataclass
class Mask:
    place: list[float]
    url: str
    score: float | None


def place_boxes(own: Annotations, shares_xyxy: Floats, faults: Mapping[int, str]) -> list[Box]:
    """`shares_xyxy` are the boxes in 0..1 of the picture. Those that are not finite are skipped."""
    boxes = []
    for row in np.flatnonzero(np.isfinite(shares_xyxy).all(1)).tolist():
        near, far = np.sort(100 * shares_xyxy[row].reshape(2, 2), 0).clip(-_MARGIN, 100 + _MARGIN)
        label = "" if own.labels is None else f"{own.labels[row]:g}"
        values = ", ".join(f"{value:.4g}" for value in own.boxes[row])
        tooltip = faults.get(row) or f"{label and f'class {label}, '}box [{values}]"
        place = [*near.tolist(), *(far - near).tolist()]
        boxes.append(Box(place, label, _score(own, row), tooltip, row in faults))
    # Small boxes come last, so that the pointer can reach them.
    return sorted(boxes, key=lambda box: (box.is_faulty, -box.place[2] * box.place[3]))


def place_masks(own: Annotations, frame_hw: tuple[float, ...]) -> list[Mask]:
    """Each mask, cut to its extent. `frame_hw` is the picture's size in the masks' pixels."""
    masks = []
    percent_xy = 100 * own.mask_step / np.array(frame_hw[::-1])
    for row, packed in enumerate(() if own.masks is None else own.masks):
        plane: NDArray[np.uint8] = np.unpackbits(packed, axis=-1)
        rows, columns = np.flatnonzero(plane.any(1)), np.flatnonzero(plane.any(0))
        if len(rows):
            near, far = np.array([columns[0], rows[0]]), np.array([columns[-1], rows[-1]]) + 1
            inside = plane[near[1] : far[1], near[0] : far[0]] > 0
            # The first colour is left out, since it resembles that of predictions.
            layer = mask_layer(inside, row + 1, None if own.scores is None else _PREDICTED)
            place = [*(near * percent_xy).tolist(), *((far - near) * percent_xy).tolist()]
            masks.append(Mask(place, data_url(layer), _score(own, row)))
    return masks


def _score(own: Annotations, row: int) -> float | None:
    return None if own.scores is None else float(np.nan_to_num(own.scores[row]))
