"""Kinds of Linux machine, made by taking rights away from a process as a container does.

Each is a function for `preexec_fn`.
"""

import ctypes
import errno
import platform
import struct

_UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine())
_LANDLOCK = 444
_CAP_SYS_ADMIN = 21


def _prctl(*arguments):
    return ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:5]))


def _refuse(system_call, error):
    """Install a seccomp filter."""
    load, unless_equal, answer = 0x20, 0x15, 0x06
    program = [
        (load, 0, 0, 0),
        (unless_equal, 0, 1, system_call),
        (answer, 0, 0, 0x50000 | error),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    assert _prctl(38, 1) == _prctl(22, 2, ctypes.addressof(header)) == 0


def as_it_is():
    pass


def workstation():
    """Even root needs a user namespace here."""
    _prctl(24, _CAP_SYS_ADMIN)


def container():
    """Landlock, and no namespaces."""
    _refuse(_UNSHARE, errno.EPERM)


def cluster():
    """User namespaces, and no Landlock."""
    workstation()
    _refuse(_LANDLOCK, errno.ENOSYS)


def old_container():
    container()
    cluster()
