"""The folder that a writer fills: its images, and the list of what was changed or lost."""

import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from detsan.datasets.folders import folded, name_of, stem_of
from detsan.datasets.run_lengths import Rle
from detsan.datasets.segmentation import Polygon, parse
from detsan.findings import Location
from detsan.fixes.changes import Change
from detsan.fixes.outside import holds_image
from detsan.lint import Inspection
from detsan.targets.objects import Floats

CONVERSION = "conversion"  # in place of a rule, for a change that no finding asked for


class Output:
    """Locations in `changes` are those of the inspected dataset."""

    def __init__(self, inspection: Inspection, root: Path, *, link: bool) -> None:
        self.inspection, self.dataset, self.root = inspection, inspection.dataset, root
        self.changes: list[Change] = []
        self.origins: dict[str, int] = {}  # the image row of each file that was added
        self.size_hw = inspection.image_size_hw
        with np.errstate(all="ignore"):
            self.pixels_xyxy: Floats = inspection.objects().pixels_xyxy
        self._link = link
        self._stems: set[tuple[str, str]] = set()

    def images_of(self, split: str) -> Iterator[int]:
        """Yield a split's images, without those that would wrongly become background."""
        dataset = self.dataset
        for image in dataset.splits[split].tolist():
            labels = dataset.objects.label[dataset.objects_of(image)]
            if dataset.images.damaged[image] or (len(labels) and (labels < 0).all()):
                reason = "its annotations are missing or unusable, so it is not background"
                self.note_image(image, "leave out an image", reason)
            elif dataset.convention.relative and np.isnan(self.size_hw[image]).any():
                self.note_image(image, "leave out an image", "its size is not known")
            else:
                yield image

    def objects_of(self, image: int) -> Iterator[int]:
        for row in self.dataset.objects_of(image).tolist():
            if self.dataset.objects.label[row] < 0:
                self.note_object(row, "leave out an object", "its class is not declared")
            else:
                yield row

    def mask_of(self, row: int) -> list[Polygon] | Rle | None:
        """Return an object's RLE, or its polygons in pixels. Raises ValueError if unreadable."""
        objects = self.dataset.objects
        if not objects.segmentation.lengths[row]:
            return None
        mask = parse(objects.segmentation.raw(row))
        if isinstance(mask, Rle) or not self.dataset.convention.relative:
            return mask
        size_xy = self.size_hw[objects.image[row], ::-1]
        return [(np.resize(size_xy, len(p)) * p).round(4).tolist() for p in mask]

    def add_image(self, image: int, folder: str) -> str:
        """Copy an image into a folder, and return its name there. No two names share a stem."""
        name = name_of(self.dataset.images.file[image])
        first, suffix = stem_of(name), name.removeprefix(stem_of(name))
        stems = (f"{first}_{number}" if number > 1 else first for number in count(1))
        stem = next(stem for stem in stems if (folder, folded(stem)) not in self._stems)
        self._stems.add((folder, folded(stem)))
        if stem != first:
            self.note_image(image, "rename an image", f"its name is taken, so it is {stem}{suffix}")
        source, target = self.dataset.image_path(image), self.root / folder / (stem + suffix)
        self.origins[f"{folder}/{target.name}"] = image
        target.parent.mkdir(parents=True, exist_ok=True)
        if holds_image(source):  # or it is reported as missing
            if self._link and os.name != "nt":
                target.symlink_to(os.path.abspath(source))
            else:
                shutil.copyfile(source, target)
        return target.name

    def write(self, file: str, content: bytes) -> None:
        (self.root / file).parent.mkdir(parents=True, exist_ok=True)
        (self.root / file).write_bytes(content)

    def note_dataset(self, action: str, reason: str) -> None:
        self._note(action, reason, Location(str(self.dataset.root)), None)

    def note_image(self, image: int, action: str, reason: str) -> None:
        self._note(action, reason, Location(str(self.dataset.image_path(image))), image)

    def note_object(self, row: int, action: str, reason: str) -> None:
        self._note(action, reason, self.dataset.locate_object(row), self.dataset.objects.image[row])

    def _note(self, action: str, reason: str, place: Location, image: int | None) -> None:
        file = None if image is None else self.dataset.images.file[image]
        self.changes.append(Change(CONVERSION, action, reason, True, place, file, ()))
