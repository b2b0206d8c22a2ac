"""Decodes a brush's mask, which is a stream of bits with the runs of an RGBA image."""

from typing import Any

import numpy as np

from detsan.datasets.text import InvalidRecordError
from detsan.detection.targets.objects import Integers

_CHANNELS = 4


def decode_brush(rle: Any, height: int, width: int) -> Integers:
    """Return the pixels, counted row by row, at which the mask starts and ends in turn.

    Raises `InvalidRecordError`.
    """
    try:
        values, ends = _unpack(_Bits(rle), height * width * _CHANNELS)
    except (TypeError, ValueError) as error:
        message = f"a brush's rle is not a mask of {width} x {height}"
        raise InvalidRecordError("invalid-mask", message) from error
    # Alpha is a pixel's last value, so the run that ends a pixel gives its alpha.
    ends = np.minimum(ends // _CHANNELS, height * width)
    ends_a_pixel = np.diff(ends, prepend=0) > 0
    alpha, bounds = values[ends_a_pixel], np.r_[0, ends[ends_a_pixel]]
    is_painted = alpha > alpha.max() // 2  # the browser smooths a stroke's edges
    return np.asarray(bounds[np.diff(is_painted, prepend=False, append=False)])


class _Bits:
    def __init__(self, data: list[int]) -> None:
        self._digits, self._offset = "".join(f"{byte:08b}" for byte in bytes(iter(data))), 0

    def take(self, count: int) -> int:
        self._offset += count
        return int(self._digits[self._offset - count : self._offset], 2)


def _unpack(bits: _Bits, count: int) -> tuple[Integers, Integers]:
    """Return each run's value and end. A block is one value to repeat, or several values."""
    if bits.take(32) != count:
        raise ValueError("it has another size")
    value_bits, length_bits = bits.take(5) + 1, [bits.take(4) + 1 for _ in range(4)]
    values, ends = list[int](), [0]
    while ends[-1] < count:
        repeats, length = bits.take(1), bits.take(length_bits[bits.take(2)]) + 1
        for step in [length] if repeats else [1] * length:
            values.append(bits.take(value_bits))
            ends.append(ends[-1] + step)
    return np.array(values), np.array(ends[1:])
