"""The one schedule of checks that need not see every event."""


def is_due(number: int, always: int = 16) -> bool:
    """True for the first `always` events, counted from 1, and then four times per doubling."""
    return number <= always or number % (1 << max(number.bit_length() - 3, 0)) == 0
