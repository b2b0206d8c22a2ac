"""Decodes a brush's mask, which is a stream of bits with the runs of an RGBA image."""

from typing import Any

import numpy as np

from detsan.datasets.text import InvalidRecordError
from detsan.targets.objects import Flags

_CHANNELS = 4


def decode_brush(rle: Any, height: int, width: int) -> Flags:
    """Return the (H, W) mask. Raises `InvalidRecordError`."""
    try:
        values = _unpack(_Bits(rle), height * width * _CHANNELS)
    except (TypeError, ValueError, OverflowError) as error:
        message = f"a brush's rle is not a mask of {width} x {height}"
        raise InvalidRecordError("invalid-mask", message) from error
    alpha = np.frombuffer(values, np.uint8).reshape(height, width, _CHANNELS)[..., -1]
    return np.asarray(alpha > alpha.max() // 2)  # the browser smooths a stroke's edges


class _Bits:
    def __init__(self, data: list[int]) -> None:
        self._digits, self._offset = "".join(f"{byte:08b}" for byte in data), 0

    def take(self, count: int) -> int:
        self._offset += count
        return int(self._digits[self._offset - count : self._offset], 2)


def _unpack(bits: _Bits, count: int) -> bytearray:
    """After a header, each block is one value to repeat, or several different values."""
    if bits.take(32) != count:
        raise ValueError("it has another size")
    value_bits, length_bits = bits.take(5) + 1, [bits.take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < count:
        repeats, length = bits.take(1), bits.take(length_bits[bits.take(2)]) + 1
        if repeats:
            values += bytes([bits.take(value_bits)]) * length
        else:
            values.extend(bits.take(value_bits) for _ in range(length))
    return values[:count]
