"""A mount namespace in which real files are read-only, or lie under an overlay mount."""

import os
import re
import shutil
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from detsan.sanitizer.rehearsal.paths import SYSTEM_FOLDERS, is_inside
from detsan.sanitizer.rehearsal.sandbox.system_calls import call

# From linux/sched.h, linux/mount.h and linux/fcntl.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _SUBMOUNTS, _PRIVATE, _SLAVE = 1 << 12, 1 << 14, 1 << 18, 1 << 19
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1


def protect(
    writable: Sequence[str], to_overlay: Sequence[str], upper: str, follow_automounts: bool
) -> None:
    """Make all but `writable` read-only, and overlay the folders that the kernel accepts.

    A file system that is mounted later, as by autofs, arrives writable. So it is only let in with
    `follow_automounts`.
    """
    work_dir = os.getcwd()
    keeps_all_owners = _unshare()
    call("mount", None, "/", None, _SUBMOUNTS | (_SLAVE if follow_automounts else _PRIVATE), None)
    # An overlay cannot copy a file whose owner or group the namespace lacks.
    owner = os.stat(work_dir)
    if not keeps_all_owners and (owner.st_uid, owner.st_gid) != (os.getuid(), os.getgid()):
        to_overlay = ()
    with ExitStack() as handles:
        ours = {f: _pinned(f, handles) for f in writable if f not in SYSTEM_FOLDERS}
        home = _pinned(os.path.dirname(upper), handles)
        for folder in sorted(to_overlay):  # outer folders first
            with suppress(OSError):
                _overlay(folder, _pinned(folder, handles), home, upper)
        for folder, real in ours.items():
            call("mount", real, folder, None, _BIND, None)
    _set_read_only("/", True)
    for folder in [*ours, *overlaid_folders(upper)]:
        _set_read_only(folder, False)
    for _, point in _mounts():
        if is_inside(point, SYSTEM_FOLDERS):
            with suppress(OSError):  # it was read-only before
                _set_read_only(point, False)
    os.chdir(work_dir)  # we are still in the folder under the overlay


def overlaid_folders(upper: str) -> list[str]:
    return [point for source, point in _mounts() if source == upper]


def _unshare() -> bool:
    """Enter a new mount namespace. Returns False if that needed a user namespace too."""
    with suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return True
    user, group = os.getuid(), os.getgid()
    call("unshare", _NEW_MOUNTS | _NEW_USER)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    return False


def _overlay(folder: str, lower: str, home: str, upper: str) -> None:
    has_submounts = any(point != folder and is_inside(point, [folder]) for _, point in _mounts())
    if has_submounts or is_inside(folder, overlaid_folders(upper)):
        return  # an overlay would hide those mounts, or is there already
    changes, work = (f"{home}/{name}{folder}" for name in (os.path.basename(upper), "work"))
    for new in changes, work:
        os.makedirs(new, exist_ok=True)
    shutil.copymode(lower, changes)
    os.setxattr(work, "user.detsan", b"")  # without these it would mount, but fail later
    with ExitStack() as handles:
        layers = f"upperdir={_pinned(changes, handles)},workdir={_pinned(work, handles)}"
        call("mount", upper, folder, "overlay", 0, f"lowerdir={lower},{layers},userxattr")


def _pinned(folder: str, handles: ExitStack) -> str:
    """A path to the folder that no later mount can hide, and that needs no escaping."""
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    handles.callback(os.close, handle)
    return f"/proc/self/fd/{handle}"


def _set_read_only(point: str, is_on: bool) -> None:
    """Turn it on for a mount and all below it, or turn it off for that one mount."""
    change = struct.pack("=4Q", _READ_ONLY * is_on, _READ_ONLY * (not is_on), 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_CWD, point, _AT_RECURSIVE * is_on, change, len(change))


def _mounts() -> list[tuple[str, str]]:
    """The source and the mount point of each mount."""
    rows = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().splitlines())
    return [(_unescaped(row[0]), _unescaped(row[1])) for row in rows]


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
