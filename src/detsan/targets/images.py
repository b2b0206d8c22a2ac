"""The rule for an image's pixel values."""

import math

from detsan.findings import Finding
from detsan.targets.contract import Contract

# Noise and colour jitter push values a little out of range, and do no harm.
_FAR_ABOVE = 8.0
_FAR_BELOW = -0.9
_ONE_GREY_LEVEL = 1.001 / 255


def check_image(dtype: str, lowest: float, highest: float, contract: Contract) -> Finding | None:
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
    if white is None or (lowest >= 0 and _ONE_GREY_LEVEL * white < highest <= white):
        return None
    span = (
        f"an image has values from {lowest:.4g} to {highest:.4g}, where 0 to {white:g} is expected"
    )
    if highest > _FAR_ABOVE * white:
        return Finding("image-range", span)
    if not contract.torchvision:
        return None
    if lowest < _FAR_BELOW * white:
        remedy = "The model normalises images itself. Remove Normalize from the transforms."
        return Finding("image-range", span, help=remedy)
    if lowest >= 0 and 0.5 * _ONE_GREY_LEVEL < highest / white <= _ONE_GREY_LEVEL:
        remedy = "It seems to have been divided by 255 twice. to_tensor already divides by 255."
        return Finding("image-range", span, certainty="likely", help=remedy)
    return None
