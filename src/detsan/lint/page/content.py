"""The content of the page, for dataset files and for a torch Dataset."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from detsan.drawing import draw_objects
from detsan.findings import Finding
from detsan.targets.objects import Floats

MAX_CARDS = 500  # at about 40 kB each
_MAX_SIDE = 640

Key = TypeVar("Key")


@dataclass
class Card:
    """One image that has findings."""

    name: str
    findings: list[Finding] = field(default_factory=list)
    picture: str | None = None  # a data URL


@dataclass
class Content:
    title: str
    cards: list[Card] = field(default_factory=list)
    cards_left_out: int = 0
    class_counts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by class, split
    sides_px: Floats = field(default_factory=lambda: np.zeros(0))  # square root of each box's area


def take_turns(by_rule: Iterable[Sequence[Key]]) -> list[Key]:
    """Interleave the rules' images, so a common problem does not push rare ones off the page."""
    interleaved = chain.from_iterable(zip_longest(*by_rule))
    return list(dict.fromkeys(key for key in interleaved if key is not None))


def picture_url(
    pixels: NDArray[np.uint8],
    boxes_xyxy: Floats,
    labels: Sequence[object] | None,
    masks: Iterable[ArrayLike],
    highlighted: Iterable[int],
) -> str:
    """Draw the objects and return a data URL. Shrinking comes first, so thin lines stay visible."""
    image = Image.fromarray(pixels)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    zoom = image.width / pixels.shape[1]
    shrunk = (_nearest(np.asarray(mask), zoom) for mask in masks)
    drawn = draw_objects(
        np.asarray(image), boxes_xyxy * zoom, labels, shrunk, highlighted, min_side=400
    )
    encoded = io.BytesIO()
    drawn.save(encoded, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _nearest(mask: NDArray[Any], zoom: float) -> NDArray[Any]:
    if mask.ndim != 2:
        return mask
    rows, columns = ((np.arange(int(side * zoom)) / zoom).astype(int) for side in mask.shape)
    return np.asarray(mask[np.ix_(rows, columns)])


def sides_of(boxes_xyxy: Floats) -> Floats:
    with np.errstate(all="ignore"):
        sides = np.sqrt((boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).clip(0).prod(1))
    return np.asarray(sides[np.isfinite(sides) & (sides > 0)])
