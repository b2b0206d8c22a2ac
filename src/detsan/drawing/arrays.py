"""Making a model's input viewable."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def viewable(image: NDArray[Any]) -> NDArray[np.uint8]:
    """An (H, W, 3) or (H, W) picture, stretched to the full range however it was normalized.

    `image` is (H, W), (H, W, C), or (C, H, W) with at most four channels.
    """
    if image.ndim == 3 and len(image) <= 4:
        image = np.moveaxis(image, 0, -1)
    values = np.nan_to_num(np.atleast_3d(image)[..., :3].astype(np.float32), posinf=0, neginf=0)
    lowest, highest = min(values.min(), 0), values.max()
    pixels: NDArray[np.uint8] = ((values - lowest) / (highest - lowest or 1) * 255).astype(np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels[..., 0]
