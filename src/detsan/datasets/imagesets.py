"""Split lists in the manner of VOC: train.txt and val.txt, with one image's stem a line."""

from collections import defaultdict

from detsan.datasets import text
from detsan.datasets.builder import Builder
from detsan.datasets.folders import Listing, as_posix, folded, folder_of, name_of, stem_of
from detsan.datasets.splits import SPLIT_OF_WORD

_FOLDERS = ("main", "segmentation", "imagesets", "splits")  # best first


def add_image_sets(builder: Builder, listing: Listing) -> bool:
    """Put the builder's images in the splits that list them. False where there are no lists."""
    files_named = defaultdict(list)
    for image in builder.images:
        for name in {stem_of(image.file), name_of(image.file)}:
            files_named[folded(name)].append(image.file)
    listed = False
    for file in _find_lists(listing):
        lines = text.numbered_lines(text.read_text(listing.root / file))
        found = [_images_meant(entry, file, files_named) for _, entry in lines]
        if not any(found):
            continue
        listed = True
        for (line, entry), images in zip(lines, found, strict=True):
            for image_file in images:
                builder.add_image(image_file, SPLIT_OF_WORD[stem_of(file).lower()])
            if not images:
                message = f"{text.quoted(entry)} is listed, but no annotated image has that name"
                builder.report("image-missing", message, file, line=line)
    return listed


def _find_lists(listing: Listing) -> list[str]:
    """VOC has lists for several tasks, and for each class (cat_train.txt): take one set."""
    lists = [f for f in listing.with_suffix(".txt") if stem_of(f).lower() in SPLIT_OF_WORD]
    for wanted in _FOLDERS:
        if chosen := [file for file in lists if name_of(folder_of(file)).lower() == wanted]:
            return chosen
    return [file for file in lists if not folder_of(file)]


def _images_meant(entry: str, list_file: str, files_named: dict[str, list[str]]) -> list[str]:
    # A name may hold spaces, or be followed by a flag or by the path of its annotation.
    for written in (as_posix(entry), as_posix(entry.split()[0])):
        name = name_of(written)
        if files := files_named.get(folded(name)) or files_named.get(folded(stem_of(name))):
            # VOC2007 and VOC2012 may lie side by side, each with its own lists.
            home = list_file.lower().partition("imagesets/")[0]
            files = [file for file in files if file.lower().startswith(home)] or files
            return [f for f in files if folder_of(f).endswith(folder_of(written))] or files
    return []
