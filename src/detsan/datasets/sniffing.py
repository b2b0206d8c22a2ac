"""Recognises files by their first bytes, so that a large folder is not read twice."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from detsan.datasets import text
from detsan.datasets.folders import Listing, folder_of
from detsan.datasets.matching import split_of_source

_MISSES_PER_FOLDER = 20  # more suggests a file per image, in another format


def by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(file)
    return folders


def find_by_head(
    listing: Listing, suffixes: tuple[str, ...], fits: Callable[[str], object]
) -> list[str]:
    """Find the files whose start fits. If there are any, an empty file of a split counts too."""
    fitting, empty = [], []
    for files in by_folder(listing.with_suffix(*suffixes)).values():
        misses = 0
        # Files that are named after an image come last, so that they cannot hide an export.
        for file in sorted(files, key=listing.is_named_after_image):
            if fits(head := text.read_head(listing.root / file)):
                fitting.append(file)
            elif (misses := misses + 1) > _MISSES_PER_FOLDER:
                break
            elif not head.strip() and split_of_source(file) in ("train", "val"):
                empty.append(file)
    return fitting and fitting + empty
