"""Lists the files that make up a dataset, and where each goes in the copy."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from detsan.datasets import Dataset
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, folder_of, stem_of
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.datasets.table import Texts
from detsan.datasets.text import read_text
from detsan.datasets.yolo.config import NAME_FILES, Config, find_configs, read_config
from detsan.errors import DetsanError
from detsan.fixes.changes import CHANGE_LIST

_VERSION_CONTROL = (".git", ".hg", ".svn", ".dvc")  # they describe the source, not the copy
_README_OR_LICENCE = re.compile(r"readme|licen[sc]e|copying|citation", re.IGNORECASE)
_NAMES_KEY = re.compile(r"""^\s*names\s*[:=][ \t]*["']?([^\s"'\[{#][^"'#\r\n]*)""", re.MULTILINE)
_OUTSIDE = "external"


@dataclass(frozen=True)
class Inventory:
    """Paths in the copy are strings, relative to its root. Paths in the source are absolute."""

    files: dict[str, Path]
    folders: dict[str, Path]  # the dataset's own; not outside folders that only hold its images
    config: Config | None  # the source's data.yaml or .data file
    entry: str  # what to read in the copy: "" for its folder, else a file
    lists: tuple[str, ...]  # image lists: first those that the config names, then the others
    named_lists: tuple[str, ...]  # only those that the config names
    class_files: tuple[str, ...]
    placement: "Placement"

    @property
    def config_file(self) -> str | None:
        """The config's path in the copy. None if absent or unreadable (it is then only copied)."""
        config = self.config
        if config and config.path and not config.error:
            return self.placement.place(config.path)
        return None

    @property
    def is_darknet(self) -> bool:
        return (self.config_file or "").lower().endswith(".data")

    def moved(self, dataset: Dataset, root: Path) -> Dataset:
        """Return the source's table, with the paths that its files have in the copy at `root`."""

        def places(files: Texts) -> Texts:
            return Texts.of([self.placement.place(dataset.root / file) or file for file in files])

        images = replace(dataset.images, file=places(dataset.images.file))
        return replace(dataset, root=root, images=images, sources=places(dataset.sources))

    def copy_to(self, root: Path, *, link: bool) -> list[str]:
        """Copy or link the files, and return their paths. Unreadable images are skipped."""
        for folder in {*self.folders, *map(folder_of, self.files)}:
            (root / folder).mkdir(parents=True, exist_ok=True)
        return [file for file, path in self.files.items() if _copy(path, root / file, link)]


class Placement:
    """Decides where each file goes in the copy.

    Files under the root keep their paths. Files outside it keep their paths relative to each other.
    """

    def __init__(self, root: Path, config: Path | None, used: Iterable[Path]) -> None:
        self.root, self._config = _absolute(root), config and _absolute(config)
        outside = [path for path in used if not path.is_relative_to(self.root)]
        self._above, self._prefix = None, Path()
        if outside:
            self._above = Path(os.path.commonpath([path.parent for path in outside]))
            tops = {path.relative_to(self._above).parts[0] for path in outside}
            if any(path.parent == self._above for path in outside):
                self._prefix /= _OUTSIDE
            while any(os.path.lexists(self.root / self._prefix / top) for top in tops):
                self._prefix /= _OUTSIDE
        self._outside = {*outside, *(parent for path in outside for parent in path.parents)}

    def places(self, paths: Iterable[Path]) -> dict[str, Path]:
        return {place: path for path in paths if (place := self.place(path))}

    def place(self, path: Path) -> str | None:
        """Return a path's location in the copy, or None if it is not part of the dataset."""
        path = _absolute(path)
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        if path == self._config:
            return path.name
        if self._above and path in self._outside and path.is_relative_to(self._above):
            return (self._prefix / path.relative_to(self._above)).as_posix()
        return None


def take_inventory(given: Path, dataset: Dataset) -> Inventory:
    """List what to copy: all of a given folder, or a given file and the files that it uses."""
    root, config = _absolute(dataset.root), _config_of(given, dataset)
    named = [_absolute(place) for place in _named_places(config)]
    used = [_absolute(root / file) for file in (*dataset.images.file, *dataset.sources)]
    used = [path for path in (*used, *named) if os.path.isfile(path)]
    placement = Placement(root, config.path if config else None, used)
    paths = [*used, *filter(os.path.isdir, named)]
    paths += [_absolute(config.path)] if config and config.path else []
    paths += _walk(root) if os.path.isdir(given) else _related_files(dataset, used, root)
    placed = placement.places(paths)
    placed.pop(CHANGE_LIST, None)  # from an earlier repair
    files = {place: path for place, path in sorted(placed.items()) if os.path.isfile(path)}
    folders = {place: path for place, path in placed.items() if place not in files}
    inner = {path.parent for path in files.values() if path.is_relative_to(root)}

    names = _names_file(config) if config else None
    named_files = placement.places(path for path in named if path != names).keys() & files.keys()
    named_lists = sorted(filterfalse(_is_image, named_files))
    lists = [] if dataset.format == "coco" else filter(_is_list, files)
    class_files = [file for file, path in files.items() if path == names or _is_class_file(file)]
    return Inventory(
        files=files,
        folders=placement.places([root, *sorted(inner)]) | folders,
        config=config,
        entry="" if os.path.isdir(given) else placement.place(given) or "",
        lists=tuple(dict.fromkeys((*named_lists, *lists))),
        named_lists=tuple(named_lists),
        class_files=tuple(class_files if dataset.format == "yolo" else ()),
        placement=placement,
    )


def _config_of(given: Path, dataset: Dataset) -> Config | None:
    if dataset.format != "yolo":
        return None
    if not os.path.isdir(given):
        return read_config(given)
    return next((read_config(given / file) for file in find_configs(Listing(given))), None)


def _named_places(config: Config | None) -> Iterator[Path]:
    if config:
        written = (entry for entries in config.splits.values() for entry in entries)
        yield from filter(None, (*map(config.resolve, written), _names_file(config)))


def _names_file(config: Config) -> Path | None:
    if config.error or not config.path:
        return None
    written = _NAMES_KEY.search(read_text(config.path))
    place = written and config.resolve(as_posix(written[1]))
    return _absolute(place) if place and os.path.isfile(place) else None


def _related_files(dataset: Dataset, used: list[Path], root: Path) -> Iterator[Path]:
    """Yield the README, licence and class files. For YOLO, also all files next to the used ones."""
    in_root = (
        p for p in root.iterdir() if _README_OR_LICENCE.match(p.name) or _is_class_file(p.name)
    )
    yield from filter(Path.is_file, in_root)
    if dataset.format == "yolo":
        for folder in {path.parent for path in used if path.parent != root}:
            yield from (path for path in folder.iterdir() if path.is_file())


def _walk(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield files and folders, including hidden ones. Links are followed, except to a parent."""
    real = os.path.realpath(folder)
    if real in above or (above and folder.name == "lost+found"):
        return
    yield folder
    for path in folder.iterdir():
        if path.name in _VERSION_CONTROL:
            continue
        if os.path.isdir(path):
            yield from _walk(path, above | {real})
        elif os.path.isfile(path):
            yield path


def _copy(path: Path, target: Path, link: bool) -> bool:
    if not os.access(path, os.R_OK):
        if _is_image(path.name):
            return False
        raise DetsanError(f"cannot read {path}: Permission denied")
    # On Windows, most users cannot create links.
    if link and os.name != "nt":
        target.symlink_to(path)
    else:
        shutil.copyfile(path, target)
    return True


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def _is_list(file: str) -> bool:
    named_after_split = stem_of(file).lower() in SPLIT_OF_WORD
    return file.lower().endswith(".txt") and (named_after_split or "imagesets/" in file.lower())


def _is_class_file(file: str) -> bool:
    name = os.path.basename(file).lower()
    return name in NAME_FILES or name.endswith((".names", ".labels"))
