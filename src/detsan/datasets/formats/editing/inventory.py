"""The files that make up a dataset, and where each goes in the copy."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from detsan.datasets.folders import folder_of
from detsan.datasets.formats.editing.edits import OUTSIDE_DATASET, Change
from detsan.datasets.table import Dataset, Texts
from detsan.errors import DetsanError
from detsan.findings import Location

if TYPE_CHECKING:
    from detsan.datasets.formats.yolo.config import YoloConfig

OUTSIDE = "external"


_PLACEHOLDER = "detsan did not copy this file from outside the dataset\n"


@dataclass(frozen=True)
class Inventory:
    """What to copy. Paths in the copy are relative strings. Those in the source are absolute."""

    files: dict[str, Path]
    folders: dict[str, Path]  # the dataset's own; not outside folders that only hold its images
    config: "YoloConfig | None"  # the source's data.yaml or .data file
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
            copy_file(path, root / file, link)
        return [*self.files, *self.placeholders]


class Placement:
    """Decides where each file goes in the copy.

    Files under the root keep their paths. Files outside it keep their paths relative to each other.
    """

    def __init__(self, root: Path, config: Path | None, used: Iterable[Path]) -> None:
        self.root, self._config = absolute(root), config and absolute(config)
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
        path = absolute(path)
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        if path == self._config:
            return path.name
        if self._above and path in self._outside and path.is_relative_to(self._above):
            return (self._prefix / path.relative_to(self._above)).as_posix()
        return None


def copy_file(path: Path, target: Path, link: bool) -> None:
    if not os.access(path, os.R_OK):
        raise DetsanError(f"cannot read {path}: Permission denied")
    # On Windows, most users cannot create links.
    if link and os.name != "nt":
        target.symlink_to(absolute(path))
    else:
        shutil.copyfile(path, target)


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
