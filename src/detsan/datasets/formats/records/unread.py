"""Reports what a file's records hold, and the reader leaves out."""

from collections.abc import Iterator

from detsan.datasets.formats.reading.builder import Builder
from detsan.datasets.formats.reading.parsed_images import UNNAMED_CLASS
from detsan.datasets.formats.records import fields
from detsan.datasets.formats.records.objects import Fields, class_of, unread_keys
from detsan.datasets.text import quoted


def report_objects(builder: Builder, file: str, objects: list[Fields]) -> None:
    if unread := {key for entry in objects for key in unread_keys(entry)}:
        builder.report(
            "annotation-unread",
            f"only upright boxes are read, and not the objects' {' or '.join(sorted(unread))}",
            file,
            help="To use masks or keypoints, export the dataset as COCO.",
        )


def report_other_boxes(builder: Builder, file: str, records: list[Fields], key: str) -> None:
    if unread := {name for record in records for name in fields.other_boxes_keys(record, key)}:
        builder.report(
            "annotation-unread",
            f"the boxes in {' and '.join(map(quoted, sorted(unread)))} are not read",
            file,
            severity="warning",
            why="One field of a record is read. What the other boxes cover counts as background.",
            help='If they are objects, put all in one list, each with its "label".',
        )


def report_class_fields(
    builder: Builder, file: str, records: list[Fields], key: str, objects: list[list[Fields]]
) -> None:
    """Name the fields that may hold the class, if no object has one. `objects` is per image."""
    if any(class_of(entry) is not None for of_image in objects for entry in of_image):
        return
    columns = [*_word_columns(objects), *(c for r in records for c in fields.word_lists(r, key))]
    # A field that differs within an image describes its objects. Others may describe the image.
    varying = {name for name, words in columns if len(set(words)) > 1}
    if names := sorted(varying or {name for name, _ in columns}):
        builder.report(
            "annotation-unread",
            f"no field is known to hold a class, and {' or '.join(names)} is not read as the class",
            file,
            severity="warning" if varying else "note",
            why=f"All objects then have the class {UNNAMED_CLASS!r}.",
            help='If a field holds the class, rename it to "label".',
        )


def _word_columns(objects: list[list[Fields]]) -> Iterator[tuple[str, list[str]]]:
    for of_image in objects:
        for name in {name for entry in of_image for name in fields.word_keys(entry)}:
            yield name, [str(entry.get(name)) for entry in of_image]
