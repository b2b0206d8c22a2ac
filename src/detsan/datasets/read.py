"""Detects the format at a path, and calls its reader."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from detsan.datasets import text
from detsan.datasets.coco import reader as coco
from detsan.datasets.folders import IMAGE_SUFFIXES, Listing
from detsan.datasets.masks.layout import find_layout
from detsan.datasets.masks.reader import read_masks
from detsan.datasets.matching import ANNOTATION_FOLDER
from detsan.datasets.table import Dataset, Format, MaskReading
from detsan.datasets.voc import reader as voc
from detsan.datasets.yolo import config as yolo_config
from detsan.datasets.yolo import reader as yolo
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.findings.wording import require_choice

_FORMAT_NAMES: dict[Format, str] = {
    "coco": "COCO JSON",
    "yolo": "YOLO labels",
    "voc": "Pascal VOC XML",
    "masks": "PNG masks",
}
_NATIVE_FORMATS = {  # recognised by a word near the start of the file
    "<annotations>": "CVAT's own XML",
    '"shapes"': "LabelMe's JSON",
    '"completed_by"': "Label Studio's own JSON",
    '"coordinates"': "CreateML JSON",
    '"shape_attributes"': "VGG Image Annotator's JSON",
}
_IMAGE_FOLDERS = ("images", "Images", "JPEGImages", "train", "val", "valid")


def read_dataset(
    path: str | Path, format: Format | None = None, masks: MaskReading | None = None
) -> Dataset:
    """Read a folder, a COCO file, a data.yaml or a Darknet .data file.

    `format` overrides detection. `masks` says what the values in a mask file mean: "instances" (one
    object per value), "classes" (one object per blob of each value) or "components" (one object per
    foreground blob). The default is instances, with a finding if that looks wrong.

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
    with gc_paused():
        is_folder = os.path.isdir(path)
        dataset = _read_folder(path, format, masks) if is_folder else _read_file(path, format)
    if not len(dataset.images):
        cause = f": {dataset.findings[0].message}" if dataset.findings else ""
        raise DetsanError(f"found no images with {_FORMAT_NAMES[dataset.format]} in {path}{cause}")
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


def _read_folder(folder: Path, format: Format | None, masks: MaskReading | None) -> Dataset:
    listing = Listing(folder)
    format = format or _detect(listing, prefer_masks=masks is not None)
    if format == "masks":
        return read_masks(listing, masks)
    if format == "voc":
        return voc.read_voc(listing)
    if format == "coco":
        if not (files := coco.find_annotations(listing)):
            raise DetsanError(f"found no COCO JSON in {folder}")
        return coco.read_coco(listing, files)
    configs = yolo_config.find_configs(listing)
    if len(configs) > 1:
        raise DetsanError(
            f"{folder} holds {' and '.join(configs)}. Give the path of the one to read."
        )
    config = yolo_config.read_config(folder / configs[0]) if configs else yolo_config.Config()
    return yolo.read_yolo(listing, config)


def _detect(listing: Listing, prefer_masks: bool) -> Format:
    evidence: dict[Format, object] = {
        "coco": coco.find_annotations(listing),
        "yolo": yolo_config.find_configs(listing) or yolo.has_labels(listing),
        "voc": voc.find_annotations(listing),
    }
    found = [format for format, files in evidence.items() if files]
    # Masks often come with other annotations. Prefer those, since they name the classes.
    if (prefer_masks or not found) and find_layout(listing).images:
        return "masks"
    if len(found) > 1:
        raise DetsanError(
            f"{listing.root} holds {' and '.join(_FORMAT_NAMES[format] for format in found)}. "
            f"Choose with --format {'|'.join(found)}."
        )
    if not found:
        for file in listing.with_suffix(".json", ".xml")[:5]:
            _reject_native_format(listing.root / file)
        raise DetsanError(
            f"{listing.root} is not a dataset that detsan reads: it has "
            f"{counted(len(listing.images), 'image')}, but no COCO JSON, no Pascal VOC XML, "
            "and no YOLO labels or PNG masks with the same names as the images"
        )
    return found[0]


def _reject_native_format(path: Path) -> None:
    head = text.read_head(path)
    for word, name in _NATIVE_FORMATS.items():
        if word in head and '"images"' not in head and '"categories"' not in head:
            raise DetsanError(f"{path} is {name}. Export it as COCO, YOLO or Pascal VOC.")


def _read_file(path: Path, format: Format | None) -> Dataset:
    suffix = path.suffix.lower()
    if format is None:
        _reject_native_format(path)
    if suffix == ".json" and format in (None, "coco"):
        listing = Listing(_root_of(path))
        return coco.read_coco(listing, [listing.relative(path)])
    if suffix in yolo_config.SUFFIXES and format in (None, "yolo"):
        config = yolo_config.read_config(path)
        if not (config.splits or config.names or config.error):
            raise DetsanError(f"{path} {yolo_config.NO_DATASET}")
        base = path.parent / config.base
        return yolo.read_yolo(Listing(base if os.path.isdir(base) else path.parent), config)
    if suffix in (".xml", ".txt", *IMAGE_SUFFIXES):
        raise DetsanError(f"{path} is one file of a dataset. Give the dataset's folder.")
    if suffix in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise DetsanError(f"{path} is an archive. Unpack it, and give the folder.")
    kind = _FORMAT_NAMES[format] if format else "a dataset"
    raise DetsanError(f"{path} is not {kind}. Give a folder, a COCO .json, a data.yaml or a .data.")


def _root_of(annotation_file: Path) -> Path:
    """Return the file's folder, or its parent if the images are in a separate folder."""
    folder = annotation_file.parent
    absolute = Path(os.path.abspath(folder))
    above = folder.parent if folder.name not in ("", "..") else absolute.parent
    if ANNOTATION_FOLDER.fullmatch(absolute.name):
        return above
    images_are_above = any(os.path.isdir(above / name) for name in _IMAGE_FOLDERS)
    return above if images_are_above and not Listing(folder).images else folder
