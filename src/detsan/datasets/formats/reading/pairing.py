"""Finds annotation files, and pairs them and the paths in them with image files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from detsan.datasets import text
from detsan.datasets.folders import Listing, folded, folder_of, joined, name_of, stem_of
from detsan.datasets.splits import split_named

IMAGE_FOLDER = re.compile(r"(jpeg|png)?(images?|imgs?)|photos?|pictures?", re.IGNORECASE)
ANNOTATION_FOLDER = re.compile(r"annot\w*|anns?|labels?|masks?|xmls?|jsons?", re.IGNORECASE)
# Files are recognized by their first bytes. If this many of a folder do not fit, it probably holds
# a file per image in another format, and the rest are not opened.
FILES_TO_SNIFF = 20


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    return split_named(reversed(folder.split("/")))


def split_of(file: str) -> str | None:
    """Return the split that a file's folder names indicate."""
    return split_of_folder(folder_of(file))


def split_of_source(file: str) -> str | None:
    """Return the split of an annotation file or list, from its name or else its folders."""
    return split_named([stem_of(file)]) or split_of(file)


@lru_cache(maxsize=4096)
def folder_key(folder: str) -> tuple[str, ...]:
    """Return a folder's parts without "images" or "labels", so images/val equals labels/val."""
    parts = folded(folder).split("/")
    return tuple(
        part
        for part in parts
        if part and not IMAGE_FOLDER.fullmatch(part) and not ANNOTATION_FOLDER.fullmatch(part)
    )


def pair(
    annotations: Iterable[str], images: Sequence[str], stem: Callable[[str], str] = stem_of
) -> dict[str, str]:
    """Map each image to the nearest annotation file with the same stem, never across splits.

    `stem` returns the stem of the image that an annotation file describes.
    """
    exact, pairs, unpaired = defaultdict(list), dict[str, str](), []
    for image in images:
        exact[folder_key(folder_of(image)), stem_of(image)].append(image)
    for annotation in annotations:
        matches = exact.get((folder_key(folder_of(annotation)), stem(annotation)), [])
        # If images/a.jpg exists, masks/a.png is not a second image.
        matches = [image for image in matches if not _among_annotations(image)] or matches
        pairs.update({image: annotation for image in matches if image not in pairs})
        if not matches:
            unpaired.append(annotation)

    free = defaultdict(list)
    for image in images:
        if image not in pairs:
            free[folded(stem_of(image))].append(image)
            free[folded(name_of(image))].append(image)  # for a.jpg.txt
    candidates = [
        (-_shared_words(annotation, image), annotation, image)
        for annotation in unpaired
        for image in free.get(folded(stem(annotation)), ())
        if not _conflict(split_of(annotation), split_of(image))
    ]
    taken = set()
    for _, annotation, image in sorted(candidates):
        if annotation not in taken and image not in pairs:
            pairs[image] = annotation
            taken.add(annotation)
    return pairs


def in_same_folders(known: Iterable[str], files: Iterable[str]) -> list[str]:
    """Return the files that share a folder with a known file. The rest are not in the dataset.

    Folders named after their file, as in ID/images/ID.png, all count as one folder.
    """

    def folder_pattern(file: str) -> tuple[str, ...]:
        stem = stem_of(file)
        return tuple("*" if part == stem else part for part in folder_of(file).split("/"))

    patterns = set(map(folder_pattern, known))
    return [file for file in files if folder_pattern(file) in patterns]


def locate(listing: Listing, written: Sequence[str], source: str) -> list[str]:
    """Resolve the paths written in one source file. They may be outdated, or only file names.

    Names repeat across splits, so the paths vote for a common base folder. A path that matches no
    file is returned as the location where it was expected.
    """
    split = split_of_source(source)
    options = [_by_base_folder(listing, path) for path in written]
    votes = Counter(origin for origins in options for origin in origins)

    def rank(origin: str) -> tuple[bool, bool, int, int]:
        # Another split may have all the same names, and so more votes if a file is missing here.
        is_in_split = split is not None and split_of_folder(origin) == split
        similarity = _shared_words(source, joined(origin, ""))
        return 2 * votes[origin] >= len(written), is_in_split, similarity, votes[origin]

    ranks = {origin: rank(origin) for origin in votes}
    if not ranks:
        return _expected(listing, written, source)
    base = max(ranks, key=ranks.__getitem__)
    files, here = [], os.path.join(listing.root, folder_of(source))
    for path, origins in zip(written, options, strict=True):
        if base in origins:
            files.append(origins[base])
            continue
        compatible = [
            o for o in origins if not _conflict(split_of_folder(o), split_of_folder(base))
        ]
        if compatible:
            files.append(origins[max(compatible, key=ranks.__getitem__)])
        elif os.path.isfile(elsewhere := os.path.join(here, path)):
            files.append(listing.relative(Path(elsewhere)))
        else:
            files.append(path if "/" in path and not base else joined(base, _tail(path, base)))
    return files


def locate_in_subset(
    listing: Listing, written: Sequence[str], source: str, subset: str
) -> list[str]:
    """Resolve the paths of one subset, such as "Train", in its is_in_split folder if it has one."""
    split, folder = split_named([subset]), f"/{folded(subset)}/"
    in_folder = [file for file in listing.images if subset and folder in f"/{folded(file)}"]
    in_split = [file for file in listing.images if split and split_of(file) == split]
    for files in filter(None, (in_folder, in_split)):
        part = Listing(listing.root, files)
        if 2 * sum(bool(part.named(part.with_image_suffix(p))) for p in written) >= len(written):
            listing = part
            break
    return locate(listing, list(map(listing.with_image_suffix, written)), source)


def _expected(listing: Listing, written: Sequence[str], source: str) -> list[str]:
    """Resolve paths when no image is in the dataset: they are outside it, or were not copied."""
    here, split = folder_of(source), split_of_source(source)
    # Two splits may each have a 0001.jpg, and these must not become one image.
    base = here if split in (None, split_of(source)) else split or here

    def place(path: str) -> str:
        if "/" not in path:
            return joined(base, path)
        if os.path.isfile(elsewhere := os.path.join(listing.root, here, path)):
            return listing.relative(Path(elsewhere))
        return path if split_of(path) or not base else joined(base, _tail(path, base))

    return list(map(place, written))


def _by_base_folder(listing: Listing, written: str) -> dict[str, str]:
    """Return the files whose paths end most like this one, keyed by the implied base folder."""
    files = listing.named(written) or ("%" in written and listing.named(unquote(written)))
    if not files:
        return {}
    if "/" not in written:
        exact_last = sorted(files, key=lambda file: name_of(file) == written)
        return {folder_of(file): file for file in exact_last}
    folders = folded(folder_of(written)).split("/")[::-1]
    depths = [_common_length(folded(folder_of(file)).split("/")[::-1], folders) for file in files]
    return {
        "/".join(file.split("/")[: -1 - depth]): file
        for file, depth in zip(files, depths, strict=True)
        if depth == max(depths) and (depth or not _conflict(split_of(file), split_of(written)))
    }


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _tail(path: str, base: str) -> str:
    """Return the part of a path to look up: only the name if it points outside, else all of it."""
    is_outside = path.startswith(("/", "../")) or ":" in path
    return name_of(path) if is_outside and base else path


def _among_annotations(file: str) -> bool:
    folders = folder_of(file).split("/")
    in_images = any(map(IMAGE_FOLDER.fullmatch, folders))
    return not in_images and any(map(ANNOTATION_FOLDER.fullmatch, folders))


def _conflict(one: str | None, other: str | None) -> bool:
    return None not in (one, other) and one != other and "trainval" not in (one, other)


def _shared_words(annotation: str, image: str) -> int:
    """Score how well an image's folder matches an annotation file's path."""

    def words(path: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", folded(path)))

    in_images = any(map(IMAGE_FOLDER.fullmatch, folder_of(image).split("/")))
    return 2 * len(words(annotation) & words(folder_of(image))) + in_images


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
            elif (misses := misses + 1) > FILES_TO_SNIFF:
                break
            elif not head.strip() and split_of_source(file) in ("train", "val"):
                empty.append(file)
    return fitting and fitting + empty


def in_fitting_folders(listing: Listing, suffix: str, fits: Callable[[str], object]) -> list[str]:
    """Find all the files, valid or not, of the folders in which the start of some file fits."""
    return [
        file
        for files in by_folder(listing.with_suffix(suffix)).values()
        if any(fits(text.read_head(listing.root / file)) for file in files[:FILES_TO_SNIFF])
        for file in files
    ]
