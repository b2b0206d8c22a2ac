"""The folder that a writer fills: its images, and the list of what was changed or lost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from detsan.datasets.folders import folded
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import CONVERSION, Change
from detsan.datasets.formats.editing.image_files import Replacement, holds_image
from detsan.datasets.formats.editing.inventory import copy_file
from detsan.datasets.segmentation import Polygon, Rle, parse
from detsan.datasets.table import Dataset
from detsan.detection.arrays import Flags, Floats
from detsan.detection.targets import Defect
from detsan.findings import Location


class ConvertedCopy:
    """The folder that a writer fills. Locations in `changes` are those of `dataset`."""

    def __init__(
        self,
        dataset: Dataset,
        size_hw: Floats,
        were_read: Flags,
        image_defects: Sequence[Defect],
        root: Path,
        *,
        link: bool,
        editor: Editor | None = None,
    ) -> None:
        """The arrays have a row per image. Keypoints are read through `editor`."""
        self.dataset, self.size_hw, self.root = dataset, size_hw, root
        self.were_read, self.image_defects = were_read, image_defects
        self.changes: list[Change] = []
        self.origins: dict[str, int] = {}  # the image row of each file that was added
        self.rows: dict[str, int] = {}  # the object row of each `Location.record` that was written
        with np.errstate(all="ignore"):
            self.pixels_xyxy: Floats = dataset.boxes_in(size_hw).pixels_xyxy
        skeletons = editor.skeletons() if editor else {}
        self.skeletons = {label: each for label, each in skeletons.items() if each.count}
        self._link, self._editor = link, editor if skeletons else None
        self._stems = Counter[tuple[str, str]]()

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

    def size_xy(self, row: int) -> Floats:
        """Return the width and height of an object's image."""
        return self.size_hw[self.dataset.objects.image[row], ::-1]

    def mask_of(self, row: int) -> list[Polygon] | Rle | None:
        """Return an object's RLE, or its polygons in pixels. Raises ValueError if unreadable."""
        objects = self.dataset.objects
        if not objects.segmentation.lengths[row]:
            return None
        mask = parse(objects.segmentation.raw(row))
        if isinstance(mask, Rle) or not self.dataset.convention.relative:
            return mask
        return [(np.resize(self.size_xy(row), len(p)) * p).round(4).tolist() for p in mask]

    def keypoints_of(self, row: int) -> Floats:
        """Return (K, 3) x and y in pixels, and visibility. K is that of the object's class.

        A keypoint that is not labeled is all zeros.
        """
        if not self._editor:
            return np.zeros((0, 3))
        objects = self.dataset.objects
        skeleton = self.skeletons.get(int(objects.label[row]))
        zeros = np.zeros((skeleton.count if skeleton else 0, 3))
        try:
            points = self._editor.keypoints(row)
            if points[:, 2].any() and len(points) != len(zeros):
                raise ValueError(f"it has {len(points)}, but its class has {len(zeros)}")
        except ValueError as error:
            self.note_object(row, "leave out an object's keypoints", str(error))
            return zeros
        if self.dataset.convention.relative:
            points = points * [*self.size_xy(row), 1]
        return np.where(points[:, 2:] > 0, points, 0) if points[:, 2].any() else zeros

    def add_image(self, image: int, folder: str, new: Replacement | None = None) -> str:
        """Copy an image, or write `new` for it, and return its name. No two names share a stem."""
        source = self.dataset.image_path(image)
        stem = self._free_stem(source.stem, folder)
        target = self.root / folder / (stem + (new.suffix if new else source.suffix))
        if stem != source.stem:
            reason = f"its name is taken or hidden, so it is {target.name}"
            self.note_image(image, "rename an image", reason)
        self.origins[f"{folder}/{target.name}"] = image
        target.parent.mkdir(parents=True, exist_ok=True)
        if new:
            self.note_image(image, new.action, f"{new.reason}, so it is {target.name}")
            target.write_bytes(new.content())
        elif holds_image(source):  # if not, it is not copied, and so reported as missing
            copy_file(source, target, self._link)
        return target.name

    def _free_stem(self, wanted: str, folder: str) -> str:
        first = wanted.lstrip(".") or "image"
        number = self._stems[folder, folded(first)]  # the lower numbers are taken
        stem = f"{first}_{number + 1}" if number else first
        while (folder, folded(stem)) in self._stems:
            number += 1
            stem = f"{first}_{number + 1}"
        self._stems[folder, folded(stem)] = 1
        self._stems[folder, folded(first)] = number + 1
        return stem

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
