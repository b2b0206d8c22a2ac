"""Lists the files that make up a dataset, and where each goes in the copy."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.fix.changes import CHANGE_LIST, OUTSIDE_DATASET, Change
from detsan.datasets.fix.outside import Boundary, is_class_file, is_image_name, is_list, is_readme
from detsan.datasets.folders import Listing, folder_of
from detsan.datasets.formats.yolo.config import Config, find_configs, find_names_file, read_config
from detsan.datasets.table import Texts
from detsan.errors import DetsanError
from detsan.findings import Location

_VERSION_CONTROL = (".git", ".hg", ".svn", ".dvc")  # they describe the source, not the copy
OUTSIDE = "external"
_PLACEHOLDER = "detsan did not copy this file from outside the dataset\n"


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
    left_out: dict[str, Path]  # files and folders from outside that are no part of the dataset
    # A missing label file would mean background, so a used file that is left out stays unreadable.
    placeholders: tuple[str, ...]

    @property
    def source_folders(self) -> list[Path]:
        """The folders in which a new file would become a part of the source."""
        return [*self.folders.values(), *filter(os.path.isdir, self.left_out.values())]

    def omissions(self) -> Iterator[Change]:
        """Yield a change for each file or folder that is left out."""
        action = "leave out what is outside the dataset"
        for place, path in self.left_out.items():
            why = "has none of its files" if os.path.isdir(path) else "is no image or annotation"
            reason = f"it leads to {os.path.realpath(path)}, which {why}"
            yield Change(OUTSIDE_DATASET, action, reason, True, Location(place), None, ())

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
        """Copy or link the files, and return their paths."""
        for folder in {*self.folders, *map(folder_of, (*self.files, *self.placeholders))}:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for file in self.placeholders:
            (root / file).write_text(_PLACEHOLDER)
        for file, path in self.files.items():
            _copy(path, root / file, link)
        return [*self.files, *self.placeholders]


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
                self._prefix /= OUTSIDE
            while any(os.path.lexists(self.root / self._prefix / top) for top in tops):
                self._prefix /= OUTSIDE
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
    root, is_folder = _absolute(dataset.root), os.path.isdir(given)
    config, names = _config_of(given, dataset)
    named = [_absolute(place) for place in _named_places(config)]
    used = [_absolute(root / f) for f in (*dataset.images.file, *dataset.sources, *dataset.lists)]
    used = [path for path in (*used, *named, *filter(None, [names])) if os.path.isfile(path)]
    configs = [_absolute(config.path)] if config and config.path else []
    # A config can name any folder as its root.
    home = given.parent if config and not is_folder else root
    boundary = Boundary(home, used, [*configs, *_parsed_files(dataset, names)])
    others = _walk(root, boundary) if is_folder else _related_files(dataset, used, root)
    paths = dict.fromkeys([*used, *configs, *others])
    refused = {path for path in paths if not boundary.admits(path)}

    placement = Placement(root, config.path if config else None, set(used) - refused)
    placed = placement.places([*filter(os.path.isdir, named), *paths])
    placed = {place: path for place, path in placed.items() if path not in refused}
    placed.pop(CHANGE_LIST, None)  # from an earlier repair
    files = {place: path for place, path in sorted(placed.items()) if os.path.isfile(path)}
    folders = {place: path for place, path in placed.items() if place not in files}
    inner = {path.parent for path in files.values() if path.is_relative_to(root)}

    named_lists = sorted(filterfalse(is_image_name, placement.places(named).keys() & files.keys()))
    lists = [] if dataset.format == "coco" else filter(is_list, files)
    class_files = [file for file, path in files.items() if path == names or is_class_file(file)]
    return Inventory(
        files=files,
        folders=placement.places([root, *sorted(inner)]) | folders,
        config=config,
        entry="" if is_folder else placement.place(given) or "",
        lists=tuple(dict.fromkeys((*named_lists, *lists))),
        named_lists=tuple(named_lists),
        class_files=tuple(class_files if dataset.format == "yolo" else ()),
        placement=placement,
        left_out={placement.place(path) or path.as_posix(): path for path in sorted(refused)},
        placeholders=tuple(placement.places(sorted(refused.intersection(used) - {names}))),
    )


def _config_of(given: Path, dataset: Dataset) -> tuple[Config | None, Path | None]:
    """Return a YOLO dataset's config, and the file that its class names come from."""
    if dataset.format != "yolo":
        return None, None
    if os.path.isdir(given):
        listing = Listing(given)
        config = next((read_config(given / file) for file in find_configs(listing)), None)
        names = config.names_file if config and config.names else find_names_file(listing)
    else:
        config = read_config(given)
        names = config.names_file
    return config, names and _absolute(names)


def _named_places(config: Config | None) -> Iterator[Path]:
    if config:
        written = (entry for entries in config.splits.values() for entry in entries)
        yield from filter(None, map(config.resolve, written))


def _parsed_files(dataset: Dataset, names: Path | None) -> Iterator[Path]:
    """Yield the files that gave objects or classes, and so are certainly annotations."""
    for source in np.unique(dataset.objects.source).tolist():
        yield _absolute(dataset.root / dataset.sources[source])
    if names and os.path.realpath(names).lower().endswith(".txt"):
        yield names


def _related_files(dataset: Dataset, used: list[Path], root: Path) -> Iterator[Path]:
    """Yield the README, license and class files. For YOLO, also all files next to the used ones."""
    in_root = (path for path in root.iterdir() if is_readme(path.name) or is_class_file(path.name))
    yield from filter(Path.is_file, in_root)
    if dataset.format == "yolo":
        for folder in {path.parent for path in used if root in path.parent.parents}:
            yield from (path for path in folder.iterdir() if path.is_file())


def _walk(folder: Path, boundary: Boundary, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield files and folders, including hidden ones. Links are followed, except to a parent."""
    real = os.path.realpath(folder)
    if real in above or (above and folder.name == "lost+found"):
        return
    yield folder
    if not boundary.admits(folder):
        return
    for path in folder.iterdir():
        if path.name in _VERSION_CONTROL:
            continue
        if os.path.isdir(path):
            yield from _walk(path, boundary, above | {real})
        elif os.path.isfile(path):
            yield path


def _copy(path: Path, target: Path, link: bool) -> None:
    if not os.access(path, os.R_OK):
        raise DetsanError(f"cannot read {path}: Permission denied")
    # On Windows, most users cannot create links.
    if link and os.name != "nt":
        target.symlink_to(path)
    else:
        shutil.copyfile(path, target)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
