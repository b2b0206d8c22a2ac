"""What a dataset declares about the keypoints of one class."""

import re
from dataclasses import dataclass
from typing import Any

# A side is a word of its own: left_eye, LeftEye, L_Eye or eye.R, but not "cleft" or "Leg".
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class Skeleton:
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
