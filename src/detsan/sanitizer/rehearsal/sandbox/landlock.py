"""Refusing writes with Landlock, which needs no privileges and so also works in containers."""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from detsan.sanitizer.rehearsal.sandbox.system_calls import call

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _MAKE_DIR, _TRUNCATE = 1 << 1, 1 << 7, 1 << 14
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))

_MIN_VERSION = 3  # of Linux 6.2. Earlier ones let a process truncate any file
# A new folder harms no file, and a process cannot enter one that only Python's overlay has.
_CHANGES = _WRITE_FILE | _TRUNCATE | _REMOVE_MAKE_AND_MOVE & ~_MAKE_DIR


def is_available() -> bool:
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) >= _MIN_VERSION
    except OSError:
        return False


def restrict_writes(writable: Iterable[str]) -> None:
    """From now on, this thread and its children can change files only in these folders."""
    handled = struct.pack("=Q", _CHANGES)
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for folder in filter(os.path.isdir, writable):
        _allow(ruleset, folder, _CHANGES)
    for stream in "/dev/stdout", "/dev/stderr":  # which may lead to a log file
        with suppress(OSError):
            _allow(ruleset, stream, _WRITE_FILE | _TRUNCATE)
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    handle = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, handle)
        call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    finally:
        os.close(handle)
