"""Reads VOC-style split lists: train.txt and val.txt, with one image name per line."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from detsan.datasets import text
from detsan.datasets.folders import Listing, as_posix, folded, folder_of, name_of, stem_of
from detsan.datasets.formats.reading.builder import Builder
from detsan.datasets.formats.reading.pairing import split_of, split_of_source
from detsan.datasets.splits import SPLIT_OF_WORD, split_named

_FOLDERS = ("main", "segmentation", "imagesets", "splits")  # best first


class ImageNames:
    """Finds the images that a list entry refers to."""

    def __init__(self, images: Iterable[str]) -> None:
        self._named: dict[str, list[str]] = defaultdict(list)
        for image in images:
            for name in {stem_of(image), name_of(image)}:
                self._named[folded(name)].append(image)

    def matching(self, entry: str, list_file: str) -> list[str]:
        # A name may hold spaces, or be followed by a flag or by the path of its annotation.
        for written in (as_posix(entry), as_posix(entry.split()[0])):
            name = folded(name_of(written))
            if files := self._named.get(name) or self._named.get(stem_of(name)):
                # VOC2007 and VOC2012 may be in the same folder, each with its own lists.
                base = list_file.lower().partition("imagesets/")[0]
                files = [file for file in files if file.lower().startswith(base)] or files
                return [f for f in files if folder_of(f).endswith(folder_of(written))] or files
        return []


def assign_splits(
    builder: Builder, listing: Listing, fallback: Callable[[str], str | None] = split_of
) -> None:
    """Assign the builder's images to splits, from the lists or else from their folder names."""
    names = ImageNames(image.file for image in builder.images)
    listed = False
    for file in _find_lists(listing):
        lines = text.numbered_lines(builder.read_text(file))
        found = [names.matching(entry, file) for _, entry in lines]
        builder.check_not_empty(file, lines)
        if not any(found):
            continue
        listed = True
        builder.lists.append(file)
        for (line, entry), images in zip(lines, found, strict=True):
            for image_file in images:
                builder.add_image(image_file, SPLIT_OF_WORD[stem_of(file).lower()])
            if not images:
                message = f"{text.quoted(entry)} is listed, but no annotated image has that name"
                builder.report("image-missing", message, file, line=line)
    if not listed:
        for image in builder.images:
            builder.add_image(image.file, fallback(image.file))
    # Without a list for training, the images that are in no list are trained on.
    elif any(split_of_source(file) in ("train", "trainval") for file in builder.lists):
        for row in builder.images_in_no_split():
            if (image := builder.images[row]).source >= 0:
                report_unlisted(builder, image.file, builder.sources[image.source], row)


def report_unlisted(builder: Builder, image_file: str, source: str, row: int | None = None) -> None:
    """Report a labeled image that no list names. It has no `row` if it is not in the dataset."""
    lists = " or ".join(dict.fromkeys(map(name_of, builder.lists)))
    builder.report(
        "annotation-unread",
        f"{name_of(image_file)} has labels, but is not listed in {lists}",
        source,
        image=row,
        severity="warning",
        why="Training does not use it. A list is often older than the newest labels.",
        help="Add such images to a list. If they are left out on purpose, ignore this rule.",
        evidence={"cause": "unlisted"},
    )


def report_unknown_split(builder: Builder, file: str, name: str, line: int | None = None) -> None:
    """Report a value of a table's split column, unless it is empty or names a split."""
    if name and not split_named([name]):
        builder.report(
            "annotation-unread",
            f"the split {text.quoted(name)} is not known, so its rows are in no split",
            file,
            line=line,
            severity="warning",
            why="If there is a training split, training does not use their images.",
            help="Write train, val or test.",
            evidence={"cause": "unknown-split"},
        )


def _find_lists(listing: Listing) -> list[str]:
    """Choose one set of lists. VOC has lists per task, and per class (cat_train.txt)."""
    lists = [f for f in listing.with_suffix(".txt") if stem_of(f).lower() in SPLIT_OF_WORD]
    for wanted in _FOLDERS:
        if chosen := [file for file in lists if name_of(folder_of(file)).lower() == wanted]:
            return chosen
    return [file for file in lists if not folder_of(file)]
