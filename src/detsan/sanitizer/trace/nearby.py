"""The annotation files that a script may have read before it was watched."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

_WHOLE, _PER_IMAGE = (".json", ".xml", ".csv"), (".txt", ".xml", ".json")
_LEVELS = 3  # the image's folder, and those above it
_MAX_ENTRIES = 64  # of a folder that is not the images'
_MAX_WHOLE = 4  # of one folder. COCO has six, of which three name each folder of images


def nearby_files(images: Sequence[str]) -> Iterator[str]:
    """Yield the files around the images that may hold their objects."""
    paths = [Path(image).absolute() for image in images]
    for folder in {path.parent for path in paths}:
        inside = [path for path in paths if path.parent == folder]
        for above in (folder, *folder.parents)[:_LEVELS]:
            siblings = [] if above == folder else _subfolders(above)
            for place in above, *(each for each in siblings if "annot" in each.name.lower()):
                yield from _whole_datasets(place, folder)
            # As in labels/train/1.txt for images/train/1.jpg.
            twins = [each.joinpath(*folder.relative_to(above).parts[1:]) for each in siblings]
            for twin in twins or [folder]:
                files = (twin / f"{path.stem}{suffix}" for path in inside for suffix in _PER_IMAGE)
                yield from map(str, filter(os.path.isfile, files))


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in islice(folder.iterdir(), _MAX_ENTRIES) if path.is_dir()]
    return []


def _whole_datasets(place: Path, image_folder: Path) -> Iterator[str]:
    for suffix in _WHOLE:
        files = sorted(place.glob(f"*{suffix}"))
        if len(files) > _MAX_WHOLE:
            files = [file for file in files if image_folder.name in file.stem]
        yield from map(str, filter(os.path.isfile, files[:_MAX_WHOLE]))
