"""The one schedule of checks that need not see every event."""

_MAX_GAP_BITS = 8


def is_due(number: int, always: int = 16) -> bool:
    """True for the first `always` events, counted from 1, and then four times per doubling.

    The gap stops growing at 256, so that a fault that begins late is still seen.
    """
    gap_bits = min(max(number.bit_length() - 3, 0), _MAX_GAP_BITS)
    return number <= always or number % (1 << gap_bits) == 0
