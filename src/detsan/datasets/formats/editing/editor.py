"""The operations that a format can support. An empty list of edits means "not possible"."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, folder_of
from detsan.datasets.formats.editing.edits import (
    Edit,
    Fix,
    Removal,
    Splice,
    fix_for,
    leads_to,
    path_fix,
    relative_to,
)
from detsan.datasets.formats.editing.inventory import Inventory
from detsan.datasets.formats.editing.working_copy import WorkingCopy
from detsan.datasets.formats.reading.pairing import locate
from detsan.datasets.formats.reading.split_lists import ImageNames
from detsan.datasets.keypoints import Skeleton
from detsan.datasets.table import Dataset
from detsan.datasets.text import numbered_lines
from detsan.detection.arrays import Floats, Integers
from detsan.findings import Finding, Location


class Editor:
    """Plans edits to the working copy, and reads the fields that the table does not have.

    Object rows and image rows are those of `dataset`. The defaults suit a format with one
    annotation file per image.
    """

    def __init__(self, copy: WorkingCopy, dataset: Dataset, inventory: Inventory) -> None:
        self.copy, self.dataset, self.inventory = copy, dataset, inventory
        self.lists = ImageLists(copy, dataset, inventory)

    def text_files(self) -> list[str]:
        """Return the files that a loader reads as text."""
        return [*self.dataset.sources, *self.inventory.lists]

    def fix_paths(self) -> Iterator[Fix]:
        """Make the paths written in the files point into the copy."""
        return self.lists.fix_paths()

    def complete(self) -> Iterator[Fix]:
        """Add what the format's own tools need, for a user who asks for this format."""
        return iter(())

    def fix_record(self, finding: Finding, place: Location) -> Iterator[Fix]:
        """Yield the possible fixes, best first, for a record that is not in the table.

        `place` is the finding's location, relative to the copy.
        """
        if finding.rule != "image-missing":
            return
        if place.line and place.file in self.inventory.lists:
            edits = [self.copy.line_removal(place.file, place.line)]
            yield fix_for(finding, place, "drop a list entry", edits)
        # If a whole folder has no images, they were probably moved, not deleted.
        elif not place.line and self._is_among_paired(place.file):
            action = "leave out annotations that have no image"
            yield fix_for(finding, place, action, [Removal(place.file)])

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
        """Return whether another image has the same annotation file, as a.jpg and a.png do."""
        return self._images_of_file[self.annotation_file(image)] > 1

    def positions_read(self, image: int) -> set[int]:
        """Return the positions in its file of the image's records that are in the table."""
        return set(self.dataset.objects.position[self.dataset.objects_of(image)].tolist())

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


@dataclass(frozen=True, slots=True)
class _Entry:
    file: str
    line: int
    written: str
    is_path: bool


class ImageLists:
    """Edits the text files that list a split's images: by path in YOLO, and by stem in VOC."""

    def __init__(self, copy: WorkingCopy, dataset: Dataset, inventory: Inventory) -> None:
        self._copy, self._dataset, self._inventory = copy, dataset, inventory

    def remove_image(self, image: int) -> list[Edit]:
        entries = self._entries.get(self._dataset.images.file[image], [])
        return [self._copy.line_removal(entry.file, entry.line) for entry in entries]

    def rename_image(self, image: int, target: str) -> list[Edit]:
        """Make the paths that lead to an image lead to another file."""
        entries = self._entries.get(self._dataset.images.file[image], [])
        fixes = (self._path_fix(entry, target) for entry in entries if entry.is_path)
        return [edit for fix in fixes for edit in fix.edits]

    def fix_paths(self) -> Iterator[Fix]:
        fixes = [
            self._path_fix(entry, image)
            for image, entries in self._entries.items()
            for entry in entries
            if entry.is_path and image in self._copy.files and not self._leads_to(entry, image)
        ]
        return iter(sorted(fixes, key=lambda fix: (fix.location.file, fix.location.line)))

    def _is_for_ultralytics(self, entry: _Entry) -> bool:
        """Return whether "./" starts at the list's folder. In Darknet it is the working folder."""
        return entry.file in self._inventory.named_lists and not self._inventory.is_darknet

    def _leads_to(self, entry: _Entry, image: str) -> bool:
        folder = folder_of(entry.file)
        if self._is_for_ultralytics(entry):
            is_plain = self._line(entry).text == entry.written and entry.written.startswith("./")
            return is_plain and leads_to(entry.written, image, [folder])
        return leads_to(entry.written, image, ("", folder))

    def _path_fix(self, entry: _Entry, image: str) -> Fix:
        line = self._line(entry)
        if self._is_for_ultralytics(entry):
            splice = replace(line, text="./" + relative_to(image, folder_of(entry.file)))
        else:
            start = line.start + line.text.index(entry.written)
            splice = Splice(entry.file, start, start + len(entry.written), image)
        return path_fix(Location(entry.file, entry.line), entry.written, splice)

    def _line(self, entry: _Entry) -> Splice:
        """Return an entry's whole line, without its line ending."""
        start, end = self._copy.line_span(entry.file, entry.line)
        text = self._copy.text(entry.file)[start:end].rstrip("\r\n")
        return Splice(entry.file, start, start + len(text), text)

    @cached_property
    def _entries(self) -> dict[str, list[_Entry]]:
        """The entries for each image. An entry that matches several images is skipped."""
        entries, names = defaultdict(list), ImageNames(self._dataset.images.file)
        listing = Listing(self._copy.root, list(self._dataset.images.file))
        for file in self._inventory.lists:
            listed = [
                _Entry(file, line, written, self._is_path(file, written))
                for line, written in numbered_lines(self._copy.text(file))
            ]
            paths = [entry for entry in listed if entry.is_path]
            images = locate(listing, [as_posix(entry.written) for entry in paths], file)
            for entry, image in zip(paths, images, strict=True):
                entries[image].append(entry)
            for entry in listed:
                if not entry.is_path and len(named := names.matching(entry.written, file)) == 1:
                    entries[named[0]].append(entry)
        return entries

    def _is_path(self, file: str, written: str) -> bool:
        path = as_posix(written)
        looks_like_path = "/" in path and path.lower().endswith(IMAGE_SUFFIXES)
        # "a.jpg a_mask.png" is two paths.
        one = not any(f"{suffix} " in path.lower() for suffix in IMAGE_SUFFIXES)
        return file in self._inventory.named_lists or (looks_like_path and one)
