"""The objects of a traced image file, from the annotation files that the script itself opened."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset, load_masks, read_dataset
from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.images.files import opened_header, orientation_of, size_of
from detsan.detection.arrays import Flags, Floats
from detsan.errors import DetsanError
from detsan.formats import Format
from detsan.sanitizer.trace.nearby import nearby_files

# The formats of a file that holds a whole dataset, and of those that hold one image's objects.
_WHOLE = (".json", ".xml", ".csv", ".yaml", ".yml", ".data")
_PER_IMAGE: dict[str, Format] = {".txt": "yolo", ".xml": "voc", ".json": "labelme"}
_MAX_SOURCES = 16
_MAX_OTHERS = 2000
_MAX_DISTANCE = 4  # folders, from an annotation file or an image up to their dataset's root


@dataclass(frozen=True)
class AnnotatedImage:
    dataset: Dataset
    row: int
    size_hw: tuple[int, int]

    @cached_property
    def corners(self) -> Floats:
        """The (N, 4) boxes of its objects, as xyxy in the unit square."""
        return _corners(self.dataset, self.row, self.size_hw)

    @property
    def is_size_known(self) -> bool:
        """False if its boxes may be for another size, as after the image was shrunk on disk."""
        declared = self.dataset.images.declared_size_hw[self.row]
        return self.dataset.convention.relative or bool(np.isfinite(declared).all())

    def mask(self, number: int) -> Flags:
        """Return the (H, W) mask of one of its objects."""
        row = self.dataset.objects_of(self.row)[number]
        return np.asarray(load_masks(self.dataset, [row], self.size_hw)[0])

    def others(self, count: int) -> Iterator[tuple[str, Floats]]:
        """Yield the files and boxes of the dataset's other images with so many objects."""
        dataset = self.dataset
        counts = np.bincount(dataset.objects.image, minlength=len(dataset.images))
        for row in np.flatnonzero(counts == count)[:_MAX_OTHERS].tolist():
            if row != self.row:
                yield dataset.images.file[row], _corners(dataset, row, self.size_hw)


def _corners(dataset: Dataset, row: int, size_hw: tuple[int, int]) -> Floats:
    declared = dataset.images.declared_size_hw[row]
    height, width = declared if np.isfinite(declared).all() and declared.all() else size_hw
    boxes = dataset.boxes_in(dataset.images.declared_size_hw, dataset.objects_of(row)).corners
    return boxes if dataset.convention.relative else boxes / (width, height, width, height)


class Annotations:
    """Reads the opened files as datasets, but only as many as it takes to find the images."""

    def __init__(
        self,
        opened: Iterable[str],
        images: Sequence[str],
        traced_at: float,
        guessed: Iterable[str] = (),
    ) -> None:
        self._seen = {os.path.realpath(file) for file in opened}
        self._opened = self._seen | {os.path.realpath(file) for file in guessed}
        self._images, self._traced_at = images, traced_at
        self._by_path: dict[str, list[tuple[Dataset, int]]] = defaultdict(list)
        self._by_name: dict[str, list[tuple[Dataset, int]]] = defaultdict(list)
        self._wanted = {os.path.realpath(file) for file in images}
        self._names = {os.path.basename(file) for file in images}
        for path, format in list(dict.fromkeys(self._sources(images)))[:_MAX_SOURCES]:
            with suppress(DetsanError, OSError):
                self._add(read_dataset(path, format))
        # Folders may repeat their names. Then each needs annotations of its own.
        folders = {os.path.dirname(file) for file in self._wanted - self._by_path.keys()}
        files = {str(d.locate_image(row)) for rows in self._by_name.values() for d, row in rows}
        if len(folders) > len(files):
            self._by_name.clear()

    def of(self, file: str) -> list[AnnotatedImage]:
        """Return each version of the file's objects. A script may open several that name it."""
        rows = self._by_path.get(os.path.realpath(file)) or self._by_name[os.path.basename(file)]
        try:
            with opened_header(file) as image:
                size_hw, is_turned = size_of(image), orientation_of(image) != 1
        except (DetsanError, OSError):
            return []
        # Annotations for a turned or resized image leave open what the script should do with them.
        return [
            AnnotatedImage(dataset, row, size_hw)
            for dataset, row in rows
            if not (is_turned or (abs(dataset.images.declared_size_hw[row] - size_hw) > 1).any())
        ]

    def with_nearby_files(self) -> "Annotations":
        """Add the annotation files that lie near those images which have none so far."""
        if guessed := set(nearby_files([file for file in self._images if not self.of(file)])):
            return Annotations(self._seen, self._images, self._traced_at, guessed)
        return self

    def guessed_file(self, image: AnnotatedImage) -> str | None:
        """Return the image's annotation file, if it was only found nearby."""
        place = image.dataset.locate_image(image.row)
        is_guessed = place and os.path.realpath(place.file) in self._opened - self._seen
        return place.nearby().file if place and is_guessed else None

    def _sources(self, images: Sequence[str]) -> Iterator[tuple[Path, Format | None]]:
        by_kind: dict[tuple[str, str], list[str]] = defaultdict(list)
        for file in sorted(self._opened - self._wanted):
            by_kind[os.path.dirname(file), os.path.splitext(file)[1].lower()].append(file)
        for (folder, suffix), files in by_kind.items():
            format = "masks" if suffix in IMAGE_SUFFIXES else _PER_IMAGE.get(suffix)
            if format and (len(files) > 2 or suffix != ".json"):
                root = max((os.path.commonpath([folder, i]) for i in self._wanted), key=len)
                if len(Path(folder).relative_to(root).parts) <= _MAX_DISTANCE and _is_near(
                    root, images
                ):
                    yield Path(root), format
            if suffix in _WHOLE and len(files) <= 4:
                yield from ((Path(file), None) for file in files)

    def _add(self, dataset: Dataset) -> None:
        folders = {os.path.dirname(file) for file in self._opened}
        for row, file in enumerate(dataset.images.file):
            if (name := file.rpartition("/")[2]) not in self._names or dataset.images.damaged[row]:
                continue
            if (place := dataset.locate_image(row)) is None:
                continue
            source = os.path.realpath(place.file)
            is_used = source in self._opened or (
                dataset.traits.file_per_image and os.path.dirname(source) in folders
            )
            if not (is_used or dataset.traits.for_ultralytics):
                continue
            if os.stat(source).st_mtime > self._traced_at:  # as pseudo-labels are rewritten
                continue
            if (path := dataset.image_path(row)).exists():
                self._by_path[os.path.realpath(path)].append((dataset, row))
            else:  # the script finds its images somewhere else
                self._by_name[name].append((dataset, row))


def _is_near(root: str, images: Sequence[str]) -> bool:
    inside = (
        Path(real) for file in images if Path(real := os.path.realpath(file)).is_relative_to(root)
    )
    return any(len(path.relative_to(root).parts) <= _MAX_DISTANCE + 1 for path in inside)
