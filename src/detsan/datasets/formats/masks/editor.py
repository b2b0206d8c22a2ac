"""Edits datasets of mask files, where an object is a file or a value in a file."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from detsan.datasets.folders import Listing
from detsan.datasets.formats.editing.editor import Editor
from detsan.datasets.formats.editing.edits import Edit, Fix, Removal, Rewrite, fix_for
from detsan.datasets.formats.editing.image_files import resized_mask
from detsan.datasets.formats.masks.layout import MaskLayout, find_layout
from detsan.detection.arrays import Integers
from detsan.findings import Finding, Location


class MaskEditor(Editor):
    """Removes and resizes mask files. It never changes one object in a file of several."""

    def text_files(self) -> list[str]:
        return list(self.inventory.lists)

    def fix_record(self, finding: Finding, place: Location) -> Iterator[Fix]:
        yield from super().fix_record(finding, place)
        if finding.rule == "mask-empty":
            yield fix_for(finding, place, "drop an object", [Removal(place.file)], drops=True)

    def leave_out(self, image: int) -> list[Edit]:
        files = [self.dataset.images.file[image], *self._masks_of(image)]
        return [*map(Removal, files), *self.lists.remove_image(image)]

    def count_records(self, image: int) -> int:
        return len(self._masks_of(image))

    def drop(self, row: int) -> list[Edit]:
        objects = self.dataset.objects
        sources = objects.source[self.dataset.objects_of(objects.image[row])]
        alone_in_its_file = (sources == objects.source[row]).sum() == 1
        return [Removal(self.file_of(row))] if alone_in_its_file else []

    def set_size(self, image: int, size_hw: Sequence[int] | Integers) -> list[Edit]:
        root, (height, width) = self.copy.root, map(int, size_hw)
        return [
            Rewrite(file, partial(resized_mask, root / file, height, width))
            for file in self._masks_of(image)
        ]

    def _masks_of(self, image: int) -> list[str]:
        file, layout = self.dataset.images.file[image], self._layout
        return (
            [layout.id_maps[file]] if file in layout.id_maps else layout.object_files.get(file, [])
        )

    @cached_property
    def _layout(self) -> MaskLayout:
        return find_layout(Listing(self.copy.root))
