"""One COCO file, with its records matched to the dataset's images."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from detsan.datasets import Dataset
from detsan.datasets.fix.edits import Fix, Splice
from detsan.datasets.fix.formats.coco.ids import Key, key_of
from detsan.datasets.fix.formats.coco.json_text import Item, JsonText
from detsan.datasets.fix.formats.paths import leads_to, path_fix, relative_to
from detsan.datasets.fix.working_copy import WorkingCopy
from detsan.datasets.folders import Listing, as_posix, folder_of
from detsan.datasets.matching import locate
from detsan.findings import Location


class CocoFile(JsonText):
    def __init__(self, file: str, copy: WorkingCopy, dataset: Dataset) -> None:
        super().__init__(file, copy.text(file))
        self._copy, self._dataset = copy, dataset

    def entries_of(self, image_file: str) -> list[Item]:
        return self._entries.get(image_file, [])

    def annotations_of(self, image_file: str) -> list[Item]:
        """Return an image's annotations, including the unreadable ones."""
        keys = dict.fromkeys(key_of(entry.id) for entry in self.entries_of(image_file))
        return [annotation for key in keys for annotation in self._annotations.get(key, [])]

    def shares_id(self, image_file: str) -> bool:
        """Return whether another image has the same id, which makes its objects ambiguous."""
        own = Counter(key_of(entry.id) for entry in self.entries_of(image_file))
        return any(self._image_ids[key] > times for key, times in own.items())

    def fix_paths(self) -> Iterator[Fix]:
        """Fix each file_name. Loaders add one folder to all of them, so they must share a base."""
        present = [
            (entry, written, file)
            for file, entries in self._entries.items()
            for entry in entries
            if file in self._copy.files and (written := self.fields(entry).get("file_name"))
        ]
        bases = Counter(
            f"/{file}".removesuffix(tail).lstrip("/")
            for _, written, file in present
            if f"/{file}".endswith(tail := f"/{as_posix(written)}")
        )
        common = posixpath.commonpath([folder_of(file) for _, _, file in present] or [""])
        base = max(bases, key=bases.__getitem__, default=common)
        for entry, written, file in present:
            if not leads_to(written, file, (*bases, base, folder_of(self.file))):
                place = Location(self.file, record=f"image {entry.id}")
                for splice in self.update(entry, {"file_name": relative_to(file, base)}):
                    assert isinstance(splice, Splice)
                    yield path_fix(place, written, splice)

    @cached_property
    def _entries(self) -> dict[str, list[Item]]:
        paths = [(entry, self._path_of(entry)) for entry in self.items("images")]
        named = [(entry, path) for entry, path in paths if path]
        listing = Listing(self._copy.root, list(self._dataset.images.file))
        files = locate(listing, [path for _, path in named], self.file)
        entries = defaultdict(list)
        for (entry, _), file in zip(named, files, strict=True):
            entries[file].append(entry)
        return entries

    @cached_property
    def _annotations(self) -> dict[Key, list[Item]]:
        annotations = defaultdict(list)
        for annotation in self.items("annotations"):
            if annotation.image_id is not None:
                annotations[key_of(annotation.image_id)].append(annotation)
        return annotations

    @cached_property
    def _image_ids(self) -> Counter[Key]:
        return Counter(key_of(entry.id) for entry in self.items("images"))

    def _path_of(self, entry: Item) -> str:
        fields = self.fields(entry)
        written = fields.get("file_name") or fields.get("coco_url")
        return as_posix(written) if isinstance(written, str) else ""
