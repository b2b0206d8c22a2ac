"""Finds the images of sheets, and fills the table with their objects."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TypeVar

import msgspec

from detsan.datasets import text
from detsan.datasets.builder import Builder, Record
from detsan.datasets.folders import Listing, as_posix, name_of
from detsan.datasets.formats.drawn.sheets import Place, Sheet
from detsan.datasets.matching import in_same_folders, locate_in_subset, split_of, split_of_source
from detsan.datasets.split_lists import assign_splits
from detsan.datasets.splits import split_named
from detsan.datasets.table import NO_ID, Dataset, Traits
from detsan.detection.targets import BoxConvention
from detsan.errors import DetsanError
from detsan.findings import Finding, counted
from detsan.formats import Format

Content = TypeVar("Content")
Sheets = Mapping[str, list[Sheet]]  # by annotation file

_SPLIT_ORDER = ("train", "val", "test", "trainval", None)


def parse_files(
    builder: Builder, format: Format, files: list[str], parse: Callable[[str], Content]
) -> dict[str, Content]:
    """Parse files of many images. An unreadable one is a finding, or raises if none is left."""
    parsed, errors = {}, {}
    for file in sorted(files, key=lambda file: _SPLIT_ORDER.index(split_of_source(file))):
        try:
            parsed[file] = parse(file)
        except text.UnreadableFileError as error:
            errors[file] = error
    for file, failure in errors.items():
        if isinstance(failure, text.InvalidSyntaxError):
            failure.format = format
        if not parsed:
            raise failure
        builder.report_unreadable(file, failure)
    return parsed


def build_dataset(
    builder: Builder,
    listing: Listing,
    format: Format,
    traits: Traits,
    sheets: Sheets,
    classes: Mapping[int, str] | None = None,
) -> Dataset:
    """Without `classes`, the names are sorted and numbered from 1.

    If there is a file per image, the reader has found the images: a sheet names its image's file.
    """
    objects = [o for of_file in sheets.values() for sheet in of_file for o in sheet.objects]
    classes = classes or dict(enumerate(sorted({entry.name for entry in objects}), 1))
    has_masks = any(entry.shape.mask is not None for entry in objects)
    filler = _Filler(builder, traits, classes, has_masks)
    for file, of_file in sheets.items():
        filler.add_file(listing, file, of_file)
    _add_unannotated(builder, listing, traits)
    if any(filler.splits.values()):
        for image, split in filler.splits.items():
            file = builder.images[image].file
            builder.add_image(file, split or split_of(file))
    else:
        assign_splits(builder, listing)
    if has_masks and (count := sum(entry.shape.mask is None for entry in objects)):
        builder.report(
            "annotation-mixed",
            f"other objects have masks, so a full box is the mask of {counted(count, 'rectangle')}",
            next(f for f in sheets for s in sheets[f] for o in s.objects if o.shape.mask is None),
            severity="note",
            why="A mask head learns to fill these boxes. A model of boxes is not affected.",
            help="To train masks, draw the outline of every object that is not a rectangle.",
        )
    return builder.finish(format, traits, BoxConvention("xyxy"), classes)


class _Filler:
    def __init__(
        self, builder: Builder, traits: Traits, classes: Mapping[int, str], has_masks: bool
    ) -> None:
        self._builder, self._traits, self._has_masks = builder, traits, has_masks
        self._category_of = {name: category for category, name in classes.items()}
        self._first: dict[int, tuple[str, Sheet]] = {}  # per image
        self.splits: dict[int, str | None] = {}  # per image: the first that a file gave it

    def add_file(self, listing: Listing, file: str, sheets: list[Sheet]) -> None:
        builder, source = self._builder, self._builder.add_source(file)
        if not sheets and split_of_source(file) != "test":
            message = f"{name_of(file)} lists no images"
            builder.report("annotation-missing", message, file, help="Export it again.")
        for sheet in sheets:
            if not sheet.image:
                self._report(file, sheet, None)
        # Sorted, so that sorting a file's rows does not change which images are held out.
        sheets = sorted((sheet for sheet in sheets if sheet.image), key=attrgetter("image"))
        files, split = [sheet.image for sheet in sheets], None
        if not self._traits.file_per_image:
            files, split = _locate_images(listing, sheets, file), split_of_source(file)
        for_validation: dict[int, Sheet] = {}  # these replace the objects that train gave
        for sheet, image_file in zip(sheets, files, strict=True):
            own_split = split_named([sheet.subset]) or split
            image = builder.add_image(image_file)
            first_file, first = self._first.setdefault(image, (file, sheet))
            first_split = self.splits.setdefault(image, own_split)
            self._report(file, sheet, image)
            if first is sheet:
                self._add_objects(image, source, sheet)
            elif sheet != first and (file == first_file or own_split in (None, first_split)):
                self._reject_second(first_file, file, image)
            elif sheet != first:
                builder.report_versions(image, file)
                if builder.every_version:
                    self._add_objects(builder.add_version(image, own_split), source, sheet)
                    continue
                if own_split == "val":
                    for_validation[image] = sheet
            builder.add_image(image_file, own_split)
        builder.forget_annotations(list(for_validation))
        for image, sheet in for_validation.items():
            self._add_objects(image, source, sheet)

    def _add_objects(self, image: int, source: int, sheet: Sheet) -> None:
        builder = self._builder
        builder.images[image].source = source
        builder.images[image].damaged = sheet.lost_objects and not sheet.objects
        builder.declare_size(image, *sheet.size_hw)
        for entry in sheet.objects:
            mask = entry.shape.as_mask() if self._has_masks else None
            category = self._category_of.get(entry.name, NO_ID)
            segmentation = b"" if mask is None else msgspec.json.encode(mask)
            builder.records.append(
                Record(image, entry.shape.box_xyxy, category, source, *entry.place, segmentation)
            )

    def _reject_second(self, first_file: str, file: str, image: int) -> None:
        name = self._builder.images[image].file
        if first_file != file:
            raise DetsanError(
                f"{first_file} and {file} in {self._builder.root} give {name} different objects. "
                "Give the path of the one to read."
            )
        message = "an image is annotated twice, with different objects; only the first are read"
        advice = "Keep one set of annotations, or give two different images different names."
        self._builder.report(
            "annotation-unread", message, file, image=image, severity="warning", help=advice
        )

    def _report(self, file: str, sheet: Sheet, image: int | None) -> None:
        for place, finding in sheet.findings:
            line = place.line or None if place else None
            record = self._record(place, sheet) if place and not line else None
            self._builder.add_finding(finding, file, line=line, record=record, image=image)

    def _record(self, place: Place, sheet: Sheet) -> str:
        return self._traits.record.format(**place._asdict(), image=name_of(sheet.image))


def _locate_images(listing: Listing, sheets: list[Sheet], source: str) -> list[str]:
    """Return each sheet's image file. Subsets may repeat a name, each in its own folder."""
    written = defaultdict(list)
    for sheet in sheets:
        written[sheet.subset].append(as_posix(sheet.image))
    files = {
        subset: iter(locate_in_subset(listing, paths, source, subset))
        for subset, paths in written.items()
    }
    return [next(files[sheet.subset]) for sheet in sheets]


def _add_unannotated(builder: Builder, listing: Listing, traits: Traits) -> None:
    """Account for the images that lie among the annotated ones, but have no sheet."""
    known = {image.file for image in builder.images}
    others = [file for file in in_same_folders(known, listing.images) if file not in known]
    if traits.file_per_image:
        for file in others:
            builder.images[builder.add_image(file)].damaged = True
    elif others:
        note = Finding(
            "annotation-missing",
            f"no annotation names {counted(len(others), 'image')} among the others, such as this",
            "note",
            why="Such images are neither checked nor used, not even as background.",
            help="To use one as background, list it with no objects.",
        )
        builder.add_finding(note, others[0])
