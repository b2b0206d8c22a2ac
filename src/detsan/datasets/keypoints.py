"""Keypoints, as COCO and YOLO both hold them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from detsan.detection.arrays import Floats

# A side is a word of its own: left_eye, LeftEye, L_Eye or eye.R, but not "cleft" or "Leg".
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class Skeleton:
    """What a dataset declares about the keypoints of one class."""

    count: int
    names: tuple[str, ...] = ()  # empty if the keypoints have none
    edges: Any = None  # COCO's `skeleton`, as written
    flip_order: tuple[int, ...] = ()  # YOLO's `flip_idx`

    def mirrored_by_names(self) -> tuple[int, ...]:
        """Return the flip order that pairs left with right; empty if the names do not show it."""
        words = [tuple(word.lower() for word in _WORD.findall(name)) for name in self.names]
        number_of = {name: number for number, name in enumerate(words)}
        mirrored = [tuple(_OTHER_SIDE.get(word, word) for word in name) for name in words]
        if mirrored == words or len(number_of) < len(words) or set(mirrored) != set(words):
            return ()
        return tuple(number_of[name] for name in mirrored)


def with_visibility(points: Floats) -> Floats:
    """Turn (K, 2 or 3) keypoints into x, y and COCO's visibility, which is 0 if not labeled."""
    if points.shape[1] == 3:
        visibility = np.ceil(np.nan_to_num(points[:, 2]).clip(0, 2))
    else:
        visibility = 2.0 * ((points >= 0).all(1) & (points > 0).any(1))
    return np.column_stack([points[:, :2], visibility * np.isfinite(points).all(1)])
