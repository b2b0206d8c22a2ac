"""The operations that a format can support. An empty list of edits means "not possible"."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from detsan.datasets import Dataset
from detsan.datasets.fix.edits import Edit, Fix, Removal
from detsan.datasets.fix.formats.image_lists import ImageLists
from detsan.datasets.fix.inventory import Inventory
from detsan.datasets.fix.skeleton import Skeleton
from detsan.datasets.fix.working_copy import WorkingCopy
from detsan.datasets.folders import folder_of
from detsan.detection.targets.objects import Floats, Integers
from detsan.findings import Finding


class Editor:
    """Plans edits to the working copy, and reads the fields that the table does not have.

    Object rows and image rows are those of `dataset`. The defaults suit a format with one
    annotation file per image.
    """

    def __init__(self, copy: WorkingCopy, dataset: Dataset, inventory: Inventory) -> None:
        self.copy, self.dataset, self.inventory = copy, dataset, inventory
        self.lists = ImageLists(copy, dataset, inventory)

    def text_files(self) -> list[str]:
        """The files that a loader reads as text."""
        return [*self.dataset.sources, *self.inventory.lists]

    def fix_paths(self) -> Iterator[Fix]:
        """Make the paths written in the files point into the copy."""
        return self.lists.fix_paths()

    def complete(self) -> Iterator[Fix]:
        """Add what the format's own tools need, for a user who asks for this format."""
        return iter(())

    def fix_record(self, finding: Finding) -> Iterator[Fix]:
        """Yield the possible fixes, best first, for a record that is not in the table."""
        if finding.rule == "image-missing" and finding.location:
            place = self.copy.relative(finding.location)
            if place.line and place.file in self.inventory.lists:
                edits = self.lists.remove_line(place.file, place.line)
                yield Fix(finding.rule, "drop a list entry", finding.message, place, edits)
            # If a whole folder has no images, they were probably moved, not deleted.
            elif not place.line and self._is_among_paired(place.file):
                action = "leave out annotations that have no image"
                yield Fix(finding.rule, action, finding.message, place, [Removal(place.file)])

    def fix_file(self, rule: str, file: str) -> Iterator[Fix]:
        """Yield the fixes for a rule that is best fixed for a whole file at once."""
        return iter(())

    def leave_out(self, image: int) -> list[Edit]:
        """Remove the image, its annotations and its entries in lists."""
        edits: list[Edit] = [
            Removal(self.dataset.images.file[image]),
            *self.lists.remove_image(image),
        ]
        if (file := self.annotation_file(image)) and not self.shares_annotations(image):
            edits.append(Removal(file))
        return edits

    def count_records(self, image: int) -> int:
        """Count an image's objects, including the unreadable records."""
        return len(self.dataset.objects_of(image))

    def drop(self, row: int) -> list[Edit]:
        return []

    def drop_bad_polygons(self, row: int) -> list[Edit]:
        """Remove an object's invalid polygons, but only if it also has a valid one."""
        return []

    def set_box(self, row: int, box: Floats) -> list[Edit]:
        """Replace an object's box. `box` is in the dataset's convention."""
        return []

    def clip(self, row: int, box: Floats) -> list[Edit]:
        """Clip an object to its image. `box` is its clipped box."""
        return self.set_box(row, box)

    def scale(self, row: int, factor_xy: Floats) -> list[Edit]:
        """Scale an object's box, and its polygons if it has any."""
        return self.set_box(row, self.dataset.objects.boxes[row] * np.tile(factor_xy, 2))

    def set_class(self, row: int, label: int) -> list[Edit]:
        return []

    def set_size(self, image: int, size_hw: Sequence[int] | Integers) -> list[Edit]:
        """Set the image size that the annotations declare."""
        return []

    def box_to_polygon(self, row: int) -> list[Edit]:
        """Rewrite an object's box as a polygon."""
        return []

    def skeletons(self) -> dict[int, Skeleton]:
        """Return the skeleton of each label that has keypoints. Its count is 0 if not known."""
        return {}

    def keypoints(self, row: int) -> Floats:
        """Return an object's (K, 3) x, y and COCO's visibility, in the units of its box.

        K is 0 if it has none. Raises ValueError with the reason if they cannot be used.
        """
        return np.zeros((0, 3))

    def annotation_file(self, image: int) -> str | None:
        source = self.dataset.images.source[image]
        return None if source < 0 else self.dataset.sources[source]

    def shares_annotations(self, image: int) -> bool:
        """Whether another image has the same annotation file, as a.jpg and a.png do."""
        return self._images_of_file[self.annotation_file(image)] > 1

    def file_of(self, row: int) -> str:
        return self.dataset.sources[self.dataset.objects.source[row]]

    def _is_among_paired(self, file: str) -> bool:
        return file != self.inventory.config_file and folder_of(file) in self._paired_folders

    @cached_property
    def _paired_folders(self) -> set[str]:
        return set(map(folder_of, self.dataset.sources))

    @cached_property
    def _images_of_file(self) -> Counter[str | None]:
        return Counter(map(self.annotation_file, range(len(self.dataset.images))))


def image_of(finding: Finding) -> int | None:
    return finding.samples[0].index if finding.samples else None


def rounded(value: float) -> int | float:
    """Round away floating-point noise, and return an int for a whole number."""
    number = round(float(value), 4)
    return int(number) if number.is_integer() else number
