"""Tells a failure of the machine from a fault of the file that was being read."""

import errno
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detsan.errors import DetsanError

# A bad path or a corrupt offset gives these. Every other errno describes the machine.
_ERRNOS_OF_THE_FILE = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EINVAL, errno.EOVERFLOW),
)
_NO_MEMORY = re.compile(
    r"out of memory|insufficient memory|MEM_ERROR|Error -4 |(^|error )-9\b", re.I
)
_NO_DECODER = re.compile(r"decoder \w+ not available|could not import|No codec available", re.I)
# Pillow's decoders say this of a corrupt file, and also when their library runs out of memory.
_CORRUPT_OR_NO_MEMORY = re.compile(r"broken data|decoder (error|object)|^-2$|failed to", re.I)
_DECODER_COPIES = 4  # OpenJPEG holds each 8-bit value in 32 bits

# The fields of a finding about a file that is past a limit, or in a format that is not read.
MAY_BE_VALID: dict[str, Any] = {
    "why": "The file may be valid, but detsan can neither check it nor train on it.",
    "help": "Save it as PNG, JPEG or TIFF, in tiles or single planes if it is too large.",
}


class MachineError(DetsanError):
    """This machine cannot read a file that may be valid, so nothing may leave the file out."""


def may_be_valid(why: str) -> bool:
    """Tell from its `why` whether an `image-unreadable` finding has the fields `MAY_BE_VALID`."""
    return bool(why == MAY_BE_VALID["why"])


def missing_codec(path: Path | str, verb: str = "read") -> MachineError:
    return MachineError(f"to {verb} {path}, run: pip install imagecodecs")


@contextmanager
def machine_failures(path: Path | str, decoded_bytes: int = 0) -> Iterator[None]:
    """Raise `MachineError` for an error in the block that says nothing about the file.

    With `decoded_bytes`, an unclear error of a decoder counts too, if that much memory is not free.
    """
    try:
        yield
    except DetsanError:
        raise
    except Exception as error:
        if "requires the 'imagecodecs' package" in str(error):
            raise missing_codec(path) from error
        if cause := _cause(error, decoded_bytes):
            raise MachineError(f"cannot read {path} on this machine: {cause}") from error
        raise


def _cause(error: Exception, decoded_bytes: int) -> str:
    if isinstance(error, OSError) and error.errno is not None:
        return "" if error.errno in _ERRNOS_OF_THE_FILE else error.strerror or str(error)
    text = str(error)
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return "there is not enough memory"
    if isinstance(error, ImportError) or _NO_DECODER.search(text):
        return f"a codec is missing ({text})"
    if "can't start new thread" in text:
        return "there is not enough memory for another thread, or there are too many"
    if _CORRUPT_OR_NO_MEMORY.search(text) and not _can_reserve(_DECODER_COPIES * decoded_bytes):
        return "there is not enough memory"
    return ""


def _can_reserve(size: int) -> bool:
    try:
        mmap.mmap(-1, max(size, 1)).close()
    except OSError:
        return False
    return True
