"""Lists a dataset's files once. For speed, paths here are strings with forward slashes."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from detsan.datasets.limits import MAX_NESTING
from detsan.errors import DetsanError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".ppm", ".pgm", ".jp2", ".mpo", ".avif"),
)
OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".dng", ".jxl", ".exr", ".dcm")  # not read
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir")


class Listing:
    """The sorted paths of the files under a root, relative to it. Hidden files are skipped."""

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        self.root = root
        self.files = sorted(walk(root) if files is None else files)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return self.with_suffix(*IMAGE_SUFFIXES)

    def named(self, written: str) -> list[str]:
        """Return the files with the same name as this path, ignoring case and Unicode form."""
        return self._by_name.get(folded(name_of(written)), [])

    def is_named_after_image(self, file: str) -> bool:
        return folded(stem_of(file)) in self._image_stems

    def with_image_suffix(self, written: str) -> str:
        """Complete a name with no suffix, such as a video frame's, from the image of that name."""
        if written.lower().endswith(IMAGE_SUFFIXES):
            return written
        return written + self._image_stems.get(folded(name_of(written)), "")

    def relative(self, path: Path) -> str:
        """Return a path relative to the root, or absolute if it is outside the root."""
        absolute, root = Path(os.path.abspath(path)), Path(os.path.abspath(self.root))
        inside = absolute.is_relative_to(root)
        return (absolute.relative_to(root) if inside else absolute).as_posix()

    @cached_property
    def _image_stems(self) -> dict[str, str]:
        """The suffix for each stem."""
        return {folded(stem_of(image)): image[image.rindex(".") :] for image in self.images}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            files[folded(name_of(file))].append(file)
        return files


def walk(folder: Path, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the files under a folder. Links are followed, except back to a parent folder."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > MAX_NESTING:
        raise DetsanError(f"{folder} is nested deeper than the limit of {MAX_NESTING} folders")
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        if above and folder.name == "lost+found":
            return
        raise DetsanError(f"cannot list {folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name in _SYSTEM_FOLDERS:
            continue
        linked = entry.is_symlink()
        if os.path.isdir(entry) if linked else entry.is_dir():
            yield from walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
        elif linked or entry.is_file():
            yield prefix + entry.name


def find_images(path: str | Path) -> list[Path]:
    """Return the image at a path, or all the images under it, sorted. Raises if there are none."""
    path = Path(path)
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        raise DetsanError(f"there is no file or folder {path}")
    if not (images := Listing(path).images):
        raise DetsanError(f"there is no image under {path}")
    return [path / image for image in images]


def as_posix(written: str) -> str:
    """Normalize a path from an annotation file: forward slashes, no quotes and no "./"."""
    path = written.strip().strip('"').replace("\\", "/")
    return re.sub(r"(?<![^/])\./+|(?<=/)/+", "", path) if "./" in path or "//" in path else path


def folded(name: str) -> str:
    """Normalize case and Unicode form, as Windows and macOS do when they compare names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def stem_of(path: str) -> str:
    name = name_of(path)
    return name.rpartition(".")[0] or name


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
