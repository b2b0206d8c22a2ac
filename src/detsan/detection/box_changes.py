"""The usual ways in which all boxes are wrong alike: undoing each, and putting it into words.

The searches for one differ, since each has other evidence. They all use these. Boxes are xyxy.
"""

from detsan.detection.arrays import Floats
from detsan.detection.boxes import BoxFormat, from_xyxy, to_xyxy

_SAME_FACTOR, _SAME_RATIO = 0.03, 0.15  # between x and y. Sizes are measured less exactly
_MINOR_SHIFT = 0.2  # of the shift along the other axis


def read_again(boxes: Floats, written: BoxFormat, read: BoxFormat) -> Floats:
    """Correct boxes that were written in one format, and read in another."""
    return to_xyxy(from_xyxy(boxes, read), written)


def grown(boxes: Floats, factor_xy: Floats) -> Floats:
    """Multiply the boxes' sizes, and keep their centers."""
    return to_xyxy(from_xyxy(boxes, "cxcywh") * [1, 1, *factor_xy], "cxcywh")


def describe_shift(offset_xy: Floats, unit: str = " px") -> str:
    """Complete "the boxes lie", given their offset from where they should be."""
    ways = ("left", "right"), ("up", "down")
    return " and ".join(
        f"{abs(offset):.{int(abs(offset) < 2)}f}{unit} too far {way[int(offset > 0)]}"
        for offset, way in zip(offset_xy, ways, strict=True)
        if abs(offset) >= _MINOR_SHIFT * abs(offset_xy).max()
    )


def describe_size(ratio_xy: Floats) -> str:
    """Complete "the boxes are", given the ratio of their sides to the right ones."""
    x, y = ratio_xy
    if abs(x / y - 1) < _SAME_RATIO:
        mean = (x + y) / 2
        return f"{max(mean, 1 / mean):.2g} times too {'large' if mean > 1 else 'small'}"
    return f"{x:.2g} times as wide and {y:.2g} times as high as they should be"


def describe_factor(factor_xy: Floats) -> str:
    """Complete "multiplied by"."""
    x, y = factor_xy
    is_uniform = abs(x / y - 1) < _SAME_FACTOR
    return f"{(x + y) / 2:.3g}" if is_uniform else f"{x:.3g} in x and {y:.3g} in y"
