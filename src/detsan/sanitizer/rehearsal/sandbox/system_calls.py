"""Calling the functions of Linux that `os` does not have."""

import ctypes
import os


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(_to_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _to_c(value: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value
