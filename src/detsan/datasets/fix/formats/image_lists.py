"""Edits the text files that list a split's images: by path in YOLO, and by stem in VOC."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from detsan.datasets import Dataset
from detsan.datasets.fix.edits import Edit, Fix, Splice
from detsan.datasets.fix.formats.paths import leads_to, path_fix, relative_to
from detsan.datasets.fix.inventory import Inventory
from detsan.datasets.fix.working_copy import WorkingCopy
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing, as_posix, folder_of
from detsan.datasets.matching import locate
from detsan.datasets.split_lists import ImageNames
from detsan.datasets.text import numbered_lines
from detsan.findings import Location


@dataclass(frozen=True, slots=True)
class _Entry:
    file: str
    line: int
    written: str
    is_path: bool


class ImageLists:
    def __init__(self, copy: WorkingCopy, dataset: Dataset, inventory: Inventory) -> None:
        self._copy, self._dataset, self._inventory = copy, dataset, inventory

    def remove_image(self, image: int) -> list[Edit]:
        entries = self._entries.get(self._dataset.images.file[image], [])
        return [edit for entry in entries for edit in self.remove_line(entry.file, entry.line)]

    def rename_image(self, image: int, target: str) -> list[Edit]:
        """Make the paths that lead to an image lead to another file."""
        entries = self._entries.get(self._dataset.images.file[image], [])
        fixes = (self._path_fix(entry, target) for entry in entries if entry.is_path)
        return [edit for fix in fixes for edit in fix.edits]

    def remove_line(self, file: str, line: int) -> list[Edit]:
        return [Splice(file, *self._copy.line_span(file, line))]

    def fix_paths(self) -> Iterator[Fix]:
        fixes = [
            self._path_fix(entry, image)
            for image, entries in self._entries.items()
            for entry in entries
            if entry.is_path and image in self._copy.files and not self._leads_to(entry, image)
        ]
        return iter(sorted(fixes, key=lambda fix: (fix.location.file, fix.location.line)))

    def _is_for_ultralytics(self, entry: _Entry) -> bool:
        """Ultralytics resolves "./" from the list's folder; Darknet, from the working folder."""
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
