"""Detects the format at a path, and calls its reader."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import numpy as np

from detsan.datasets.folders import IMAGE_SUFFIXES, Listing
from detsan.datasets.matching import ANNOTATION_FOLDER
from detsan.datasets.registry import Rank, Source, readers
from detsan.datasets.table import Dataset, MaskReading
from detsan.datasets.unread import first_json_error, reject_unsupported, with_unread_files
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.findings.wording import require_choice
from detsan.formats import Format

_IMAGE_FOLDERS = ("images", "Images", "JPEGImages", "train", "val", "valid")


def read_dataset(
    path: str | Path,
    format: Format | None = None,
    masks: MaskReading | None = None,
    *,
    every_version: bool = False,
) -> Dataset:
    """Read a folder, an annotation file, a data.yaml or a Darknet .data file.

    `format` overrides detection. `masks` says what the values in a mask file mean: "instances" (one
    object per value), "classes" (one object per blob of each value) or "components" (one object per
    foreground blob). The default is instances, with a finding if that looks wrong.

    The files of two splits may annotate one image differently. With `every_version`, it then has a
    row for each. Otherwise it has the objects of val, or else the first that were read.

    Unreadable records become `Dataset.findings`. Raises DetsanError if the path is not exactly one
    detection dataset.
    """
    if format is not None:
        require_choice("format", format, get_args(Format))
    if masks is not None:
        require_choice("masks", masks, get_args(MaskReading))
    path = Path(os.path.expanduser(path))
    if not os.path.exists(path):
        raise DetsanError(f"there is no file or folder {path}")
    with gc_paused(), np.errstate(all="ignore"):  # invalid numbers may be of any size
        if os.path.isdir(path):
            dataset = _read_folder(path, format, masks, every_version)
        else:
            dataset = _read_file(path, format)
    if not len(dataset.images):
        title = readers()[dataset.format].title
        cause = f": {dataset.findings[0].message}" if dataset.findings else ""
        raise DetsanError(f"found no images with {title} in {path}{cause}")
    return dataset


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection. Parsing creates millions of lists and no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _read_folder(
    folder: Path, format: Format | None, masks: MaskReading | None, every_version: bool
) -> Dataset:
    listing = Listing(folder)
    if format:
        files = readers()[format].find(listing)
    else:
        format, files = _detect(listing, prefer_masks=masks is not None)
    source = Source(listing, files, masks, every_version)
    return with_unread_files(readers()[format].read(source), listing)


def _detect(listing: Listing, prefer_masks: bool) -> tuple[Format, list[str]]:
    known = readers()
    for rank in [Rank.MASKS, *Rank] if prefer_masks else Rank:
        searched = {name: r.find(listing) for name, r in known.items() if r.rank == rank}
        found = {name: files for name, files in searched.items() if files}
        if len(found) > 1:
            raise DetsanError(
                f"{listing.root} holds {' and '.join(known[name].title for name in found)}. "
                f"Choose with --format {'|'.join(found)}."
            )
        if found:
            return found.popitem()
    reject_unsupported(listing)
    broken = first_json_error(listing)
    raise DetsanError(
        f"{listing.root} is not a dataset that detsan reads: it has "
        f"{counted(len(listing.images), 'image')}, but no annotations for them in a known format "
        f"({', '.join(reader.title for reader in known.values())})"
        + (f". {broken}" if broken else "")
    )


def _read_file(path: Path, format: Format | None) -> Dataset:
    suffix, alone = path.suffix.lower(), Listing(path.parent, [path.name])
    candidates = [reader for name, reader in readers().items() if format in (None, name)]
    fitting = [reader for reader in candidates if suffix in reader.suffixes]
    reader = next((reader for reader in fitting if reader.find(alone)), None)
    if not reader:
        if format is None:
            reject_unsupported(alone)
        of_one_image = any(other.find(alone) for other in candidates)
        if of_one_image or suffix in (".xml", ".txt", *IMAGE_SUFFIXES):
            raise DetsanError(f"{path} is one file of a dataset. Give the dataset's folder.")
    # If no reader knows the content, the first says what is wrong with it.
    if reader := reader or next(iter(fitting), None):
        if reader.read_file:
            return reader.read_file(path)
        listing = Listing(_root_of(path))
        return reader.read(Source(listing, [listing.relative(path)]))
    if suffix in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise DetsanError(f"{path} is an archive. Unpack it, and give the folder.")
    kind = candidates[0].title if format else "a dataset"
    raise DetsanError(f"{path} is not {kind}. Give a folder, an annotation file or a data.yaml.")


def _root_of(annotation_file: Path) -> Path:
    """Return the file's folder, or its parent if the images are in a separate folder."""
    folder = annotation_file.parent
    absolute = Path(os.path.abspath(folder))
    above = folder.parent if folder.name not in ("", "..") else absolute.parent
    if ANNOTATION_FOLDER.fullmatch(absolute.name):
        return above
    images_are_above = any(os.path.isdir(above / name) for name in _IMAGE_FOLDERS)
    return above if images_are_above and not Listing(folder).images else folder
