"""A synthetic fluorescence dataset: noisy images of cells that often touch, with id-map masks."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

_SIDE_PX = 128
_STAIN = np.array([0.35, 0.65, 1.0])


def write_cells(folder: Path, train: int = 96, val: int = 16) -> None:
    """Write SPLIT/images/N.png, and SPLIT/masks/N.png in which each cell has its own value."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for number in range(count):
            image, id_map = _field_of_view(rng)
            image.save(folder / split / "images" / f"{number:04}.png")
            id_map.save(folder / split / "masks" / f"{number:04}.png")


def _field_of_view(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    id_map = np.zeros((_SIDE_PX, _SIDE_PX), np.uint8)
    glow = np.full(id_map.shape, rng.uniform(0.05, 0.15))
    for _ in range(rng.integers(8, 18)):
        distance = _ellipse(rng)
        inside = distance < 1
        if not id_map[inside].any():
            id_map[inside] = id_map.max() + 1
            glow[inside] = rng.uniform(0.5, 0.95) * (1 - 0.45 * distance[inside] ** 2)
    glow *= rng.normal(1, 0.2, glow.shape)
    sharp = Image.fromarray(_to_bytes(glow[..., None] * _STAIN))
    blurred = np.asarray(sharp.filter(ImageFilter.GaussianBlur(0.8))) / 255
    noisy = blurred + rng.normal(0, 0.02, blurred.shape)
    return Image.fromarray(_to_bytes(noisy)), Image.fromarray(id_map)


def _ellipse(rng: np.random.Generator) -> NDArray[np.float64]:
    """Each pixel's distance from the center of a random ellipse, whose edge is at 1."""
    y, x = np.mgrid[:_SIDE_PX, :_SIDE_PX] - rng.uniform(6, _SIDE_PX - 6, (2, 1, 1))
    angle, radius, stretch = rng.uniform(0, np.pi), rng.uniform(6, 11), rng.uniform(1, 1.5)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    distance: NDArray[np.float64] = np.hypot(along / stretch, across) / radius
    return distance


def _to_bytes(values: NDArray[np.float64]) -> NDArray[np.uint8]:
    return np.asarray(values.clip(0, 1) * 255, np.uint8)
