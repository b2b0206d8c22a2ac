"""Parses all the short decimal numbers in a text at once, without creating Python objects.

Each number's characters are loaded as one 64-bit word, with the first in the lowest byte.
Arithmetic on the words removes the decimal point and joins the digits: in pairs, in fours, and then
all eight.
"""

import numpy as np

from detsan.detection.targets.objects import Floats, Integers

_WIDTH = 8
_Word = np.uint64

_EACH_BYTE = _Word(0x0101010101010101)
_BYTE_PLACES = _Word(0x0706050403020100)
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(_WIDTH + 1)], _Word)
_POWERS = 10.0 ** np.arange(_WIDTH)
_JOINS = [  # per step: a mask for the digit groups, and a factor and shift to join adjacent groups
    (_Word(0x0F0F0F0F0F0F0F0F), _Word(10 << 8 | 1), _Word(8)),
    (_Word(0x00FF00FF00FF00FF), _Word(100 << 16 | 1), _Word(16)),
    (_Word(0x0000FFFF0000FFFF), _Word(10_000 << 32 | 1), _Word(32)),
]


def parse_decimals(text: bytes) -> tuple[Floats, Integers] | None:
    """Return the numbers in valid JSON, equal to what `float` gives, and their end offsets.

    Return None if there is a string, a sign, an exponent, or a number over eight characters long.
    """
    if any(mark in text for mark in b'"-eE'):
        return None
    padded = b"%b%b " % (b" " * _WIDTH, text)
    numeric = np.frombuffer(padded, np.uint8, offset=_WIDTH - 1) - np.uint8(ord(".")) <= 11
    edges = np.flatnonzero(numeric[1:] != numeric[:-1])
    ends, widths = edges[1::2], edges[1::2] - edges[0::2]
    if widths.max(initial=0) > _WIDTH:
        return None
    words = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))[ends]
    words &= _LAST_BYTES.take(widths)

    point = words >> _Word(5) & ~words >> _Word(4) & _EACH_BYTE  # "." is 0x2E, a digit 0x3N
    whole = words & (point - np.minimum(point, _Word(1)))  # the bytes before the point, if any
    words += whole * _Word(255) - point * _Word(ord("."))  # move them up one byte, over the point
    for groups, factor, shift in _JOINS:
        words &= groups
        words *= factor
        words >>= shift
    decimal_places = point * _BYTE_PLACES >> _Word(56)
    return words.view(np.int64) / _POWERS.take(decimal_places.view(np.int64)), ends
