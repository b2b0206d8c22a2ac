"""The rule for an image's pixel values."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from detsan.detection.arrays import Floats
from detsan.detection.images import IMAGENET, SYMMETRIC
from detsan.detection.targets.objects import Contract
from detsan.findings import Finding

# Noise and color jitter push values a little out of range, and do no harm.
_FAR_ABOVE = 8.0
_FAR_BELOW = -0.9
_ONE_GRAY_LEVEL = 1.001 / 255
_FAR_ABOVE_A_BYTE = 300


def check_image(dtype: str, value_range: Iterable[Any], contract: Contract) -> Finding | None:
    """Check an image's dtype, and its lowest and highest value."""
    lowest, highest = map(float, value_range)
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        return Finding(
            "image-range",
            "an image holds NaN or infinity",
            why="One such pixel makes every loss of its batch NaN.",
            help="Look for no-data pixels, or a division by the std or maximum of a blank image.",
        )
    if "float" not in dtype:
        if not contract.torchvision:
            return None
        return Finding("image-range", f"an image is {dtype}, and the model takes only floats")
    white = contract.image_max
    if white is None or (lowest >= 0 and _ONE_GRAY_LEVEL * white < highest <= white):
        return None
    span = (
        f"an image has values from {lowest:.4g} to {highest:.4g}, where 0 to {white:g} is expected"
    )
    if highest > _FAR_ABOVE * white:
        return Finding("image-range", span)
    if not contract.torchvision:
        return None
    if lowest < _FAR_BELOW * white:
        remedy = "The model normalizes images itself. Remove Normalize from the transforms."
        return Finding("image-range", span, help=remedy)
    if lowest >= 0 and 0.5 * _ONE_GRAY_LEVEL < highest / white <= _ONE_GRAY_LEVEL:
        remedy = "It seems to have been divided by 255 twice. to_tensor already divides by 255."
        return Finding("image-range", span, certainty="likely", help=remedy)
    return None


def check_standardized(pixels: Floats) -> Finding | None:
    """Report (3, N) values that were 255 times too small or too large when standardized."""
    pixels = pixels[:, pixels.any(0)]  # without the zeros that pad a batch
    if not pixels.size:
        return None
    for mean, std in (IMAGENET.columns, SYMMETRIC.columns):
        given = pixels * std + mean
        levels = given / _ONE_GRAY_LEVEL
        if levels.min() > -0.1 and levels.max() < 1.1 and np.ptp(levels, axis=1).min() > 0.25:
            fault = "divided by 255 twice before they were standardized"
            remedy = "Remove one division. ToTensor and Transformers' image processors both divide."
        # Only standardization gives black a small negative value. Raw 10-bit images have none.
        elif (
            given.min() > -0.01
            and given.max() < 255.5
            and (pixels.min() < 0 and pixels.max() > _FAR_ABOVE_A_BYTE)
        ):
            fault = "standardized while still in 0..255"
            remedy = "Divide the images by 255 before they are standardized."
        else:
            continue
        return Finding(
            "image-range",
            f"the images were {fault}",
            certainty="likely",
            why="Pretrained weights find nothing in such images, and nothing is raised.",
            help=remedy,
            notes=(f"The model gets values from {pixels.min():.4g} to {pixels.max():.4g}.",),
        )
    return None
