"""The content of the page, for dataset files and for a torch Dataset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import TypeVar

import numpy as np

from detsan.detection.arrays import Floats
from detsan.detection.boxes import box_sizes
from detsan.pages.html import Card

MAX_CARDS = 500  # at about 40 kB each

Key = TypeVar("Key")


@dataclass
class Content:
    title: str
    cards: list[Card] = field(default_factory=list)
    cards_left_out: int = 0
    class_counts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by class, split
    sides_px: Floats = field(default_factory=lambda: np.zeros(0))  # square root of each box's area
    samples: list[Card] = field(default_factory=list)  # images that show how the data was read


def take_turns(by_rule: Iterable[Sequence[Key]]) -> list[Key]:
    """Interleave the rules' images, so a common problem does not push rare ones off the page."""
    interleaved = chain.from_iterable(zip_longest(*by_rule))
    return list(dict.fromkeys(key for key in interleaved if key is not None))


def sides_of(boxes_xyxy: Floats) -> Floats:
    """Return the square root of the area of each box that has one."""
    with np.errstate(all="ignore"):
        sides = np.sqrt(box_sizes(boxes_xyxy).clip(0).prod(1))
    return np.asarray(sides[np.isfinite(sides) & (sides > 0)])
