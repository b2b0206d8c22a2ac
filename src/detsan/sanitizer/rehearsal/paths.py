"""The folders that a rehearsal treats specially: those of the system, and libraries' caches."""

import os
from collections.abc import Iterable

# Devices, shared memory and the kernel's own settings, which a rehearsal must be able to write.
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"  # users keep files there too


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or lies below one."""
    return os.path.join(path, "").startswith(tuple(os.path.join(each, "") for each in folders))


def shared_memory_folders() -> list[str]:
    """Return the folders in /dev/shm, which hold users' data and no shared memory."""
    try:
        return [entry.path for entry in os.scandir(SHARED_MEMORY) if entry.is_dir()]
    except OSError:
        return []


def cache_folders() -> list[str]:
    return [
        _user_cache(),
        *(folder for folder, _ in download_patterns()),
        *_build_caches().values(),
    ]


def download_patterns() -> list[tuple[str, str]]:
    """Return the folders of downloaded weights, each with a glob pattern of its files."""
    torch = _folder("TORCH_HOME", _user_cache(), "torch")
    hub = _hugging_face_cache()
    return [(torch, "hub/checkpoints/*"), (hub, "models--*/**/*"), (hub, "datasets--*/**/*")]


def move_caches(scratch: str, mounted: list[str]) -> None:
    """Keep native code out of the caches that have no overlay mount, where it cannot write."""
    for variable, folder in _build_caches().items():
        if not is_inside(folder, [scratch, *mounted]):
            os.environ[variable] = os.path.join(scratch, variable.lower())
    if not is_inside(_hugging_face_cache(), mounted):
        os.environ["HF_HUB_DISABLE_XET"] = "1"  # so that Python downloads the files


def _build_caches() -> dict[str, str]:
    """Return the folders of compiled code, by the variable that sets each."""
    defaults = {
        "TRITON_CACHE_DIR": (_folder("TRITON_HOME", "~"), ".triton"),
        "TORCH_EXTENSIONS_DIR": (_user_cache(), "torch_extensions"),
        "TORCHINDUCTOR_CACHE_DIR": (_folder("TMPDIR", "/tmp"),),
    }
    return {variable: _folder(variable, *default) for variable, default in defaults.items()}


def _hugging_face_cache() -> str:
    return _folder("HF_HUB_CACHE", _folder("HF_HOME", _user_cache(), "huggingface"), "hub")


def _user_cache() -> str:
    return _folder("XDG_CACHE_HOME", "~", ".cache")


def _folder(variable: str, *default: str) -> str:
    return os.path.realpath(os.path.expanduser(os.environ.get(variable) or os.path.join(*default)))
