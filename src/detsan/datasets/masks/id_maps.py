"""Decodes a mask file into object ids, and detects masks with smoothed edges."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detsan.datasets.masks.regions import Regions
from detsan.datasets.pixels import opened, opened_tiff
from detsan.targets.objects import Integers

IdMap = NDArray[Any]

_COLOUR = 1 << 24  # set in an id that is a colour, so that black can be an object
_VOC_VOID, _VOC_VOID_COLOUR = 255, [224, 224, 192]
_SPECK_PX = 4
_MIN_SPECKLED_VALUES = 3
_SPECKLED_SHARE = 0.2
_SUBSTANTIAL_SHARE = 0.1  # of the region's largest blob


def read_id_map(path: Path) -> IdMap:
    """Return (H, W) ids, with 0 for the background. Raises `UnreadableImageError`."""
    ids = _stored_ids(path)
    if ids.dtype.kind != "f":
        return ids
    ids = np.nan_to_num(ids, posinf=0, neginf=0)
    return np.asarray(np.rint(ids * 255 if ids.max() <= 1 else ids), np.int64)


def count_planes(path: Path) -> int:
    """Count the planes of a mask file. `read_id_map` reads only the first."""
    with opened_tiff(path) as file:
        return file.pages if file else 1


def name_value(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if value >> 24 == 1 else str(value)


def thresholded(id_map: IdMap) -> IdMap:
    """Return the foreground of a smoothed mask: the pixels above half of its highest value."""
    if int(id_map.max()) >> 24 == 1:
        id_map = np.maximum.reduce([id_map >> shift & 255 for shift in (0, 8, 16)])
    return np.asarray(id_map > id_map.max() / 2)


def is_smoothed(regions: Regions) -> bool:
    """Detect resampling or JPEG, which leave many values in small specks along the edges."""
    if len(regions) <= _MIN_SPECKLED_VALUES:
        return False
    blobs = np.bincount(regions.region_of_blob)
    speckled = np.count_nonzero((blobs > 1) & (regions.areas <= _SPECK_PX * blobs))
    return bool(speckled >= max(_MIN_SPECKLED_VALUES, _SPECKLED_SHARE * len(regions)))


def count_substantial_blobs(regions: Regions) -> Integers:
    """Count, per region, the blobs that are large enough to be separate objects."""
    owner, areas = regions.region_of_blob, regions.blobs.areas
    largest = np.zeros(len(regions), np.int64)
    np.maximum.at(largest, owner, areas)
    substantial = areas >= np.maximum(_SUBSTANTIAL_SHARE * largest[owner], _SPECK_PX)
    return np.bincount(owner[substantial], minlength=len(regions))


def _stored_ids(path: Path) -> IdMap:
    with opened_tiff(path) as file:
        if file and file.is_unusual_grey:
            return np.ascontiguousarray(file.values[..., 0])
    with opened(path) as image:
        if image.mode == "P":
            return _palette_ids(image)
        if len(image.getbands()) > 1:
            return _colour_ids(np.asarray(image.convert("RGBA")))
        return np.asarray(image)


def _palette_ids(image: Image.Image) -> IdMap:
    ids = np.array(image)
    if (image.getpalette() or [])[3 * _VOC_VOID :] == _VOC_VOID_COLOUR:
        ids[ids == _VOC_VOID] = 0
    return ids


def _colour_ids(rgba: NDArray[np.uint8]) -> IdMap:
    red, green, blue, alpha = np.moveaxis(rgba, 2, 0)
    opaque = alpha > 0
    has_transparency = opaque.any() and not opaque.all()
    if (red == green).all() and (green == blue).all():
        if not has_transparency:
            return np.asarray(red)
        return np.asarray(alpha if np.ptp(red[opaque]) == 0 else red * opaque)
    ids: IdMap = _COLOUR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    if has_transparency:
        return np.asarray(ids * opaque)
    background = _COLOUR
    if not (ids == background).any():
        border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
        colours, counts = np.unique(border, return_counts=True)
        background = colours[counts.argmax()]
    return np.where(ids == background, 0, ids)
