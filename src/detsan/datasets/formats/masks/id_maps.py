"""Decodes a mask file into object ids, and detects masks with smoothed edges."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detsan.datasets.formats.masks.regions import Regions
from detsan.datasets.images.files import opened_mask, opened_tiff
from detsan.datasets.images.limits import LimitError
from detsan.detection.targets.objects import Integers

IdMap = NDArray[Any]

# Set in an id that is a colour of 8 or 16 bits per channel, so that black can be an object.
_COLOUR, _DEEP_COLOUR = 1 << 24, 1 << 48
_VOC_VOID, _VOC_VOID_COLOUR = 255, [224, 224, 192]
_SPECK_PX = 4
_MIN_SPECKLED_VALUES = 3
_SPECKLED_SHARE = 0.2
_SUBSTANTIAL_SHARE = 0.1  # of the region's largest blob


def read_id_map(path: Path) -> IdMap:
    """Return (H, W) ids, with 0 for the background. Raises `UnreadableImageError`."""
    with opened_mask(path) as mask:
        if isinstance(mask, Image.Image) and mask.mode == "P":
            return _palette_ids(mask)
        if isinstance(mask, Image.Image) and len(mask.getbands()) > 1:
            is_plain = mask.mode in ("LA", "RGB", "RGBA") and "transparency" not in mask.info
            return _colour_ids(np.asarray(mask if is_plain else mask.convert("RGBA")))
        values = _as_integers(np.atleast_3d(np.asarray(mask)))
        return _colour_ids(values) if values.shape[2] > 1 else values[..., 0]


def count_planes(path: Path) -> int:
    """Count the planes of a mask file. `read_id_map` reads only the first."""
    with opened_tiff(path) as file:
        return file.pages if file else 1


def name_value(value: int) -> str:
    if value >> 48 == 1:
        return f"#{value - _DEEP_COLOUR:012x}"
    return f"#{value - _COLOUR:06x}" if value >> 24 == 1 else str(value)


def thresholded(id_map: IdMap) -> IdMap:
    """Return the foreground of a smoothed mask: the pixels above half of its highest value."""
    highest = int(id_map.max())
    if highest >> 48 == 1:
        deep = _brightest_channel(id_map, 16)
        id_map = np.where(id_map >= _DEEP_COLOUR, deep, 257 * _brightest_channel(id_map, 8))
    elif highest >> 24 == 1:
        id_map = _brightest_channel(id_map, 8)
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


def _brightest_channel(ids: IdMap, bits: int) -> IdMap:
    return np.asarray(np.maximum.reduce([(ids >> n * bits) & (2**bits - 1) for n in range(3)]))


def _as_integers(values: IdMap) -> IdMap:
    if values.dtype.kind != "f":
        return values
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return np.asarray(np.rint(values * 255 if values.max() <= 1 else values), np.int64)


def _palette_ids(image: Image.Image) -> IdMap:
    ids = np.array(image)
    if (image.getpalette() or [])[3 * _VOC_VOID :] == _VOC_VOID_COLOUR:
        ids[ids == _VOC_VOID] = 0
    return ids


def _colour_ids(values: IdMap) -> IdMap:
    """Return the ids of (H, W, C) values, which are grey or RGB, perhaps with alpha."""
    channels = list(np.moveaxis(values, 2, 0))
    if len(channels) > 4:
        raise LimitError(f"it has {len(channels)} channels, and a mask has at most 4")
    alpha = channels.pop() if len(channels) in (2, 4) else None
    if alpha is not None and (alpha.all() or not alpha.any()):
        alpha = None
    if all(np.array_equal(channels[0], channel) for channel in channels[1:]):
        if alpha is None:
            return np.asarray(channels[0])
        grey, opaque = channels[0], alpha > 0
        return np.asarray(alpha if np.ptp(grey[opaque]) == 0 else grey * opaque)
    ids = _packed(values[..., :3], 8) if values.dtype == np.uint8 else _deep_ids(values[..., :3])
    ids[_is_background(ids) if alpha is None else alpha == 0] = 0
    return ids


def _deep_ids(rgb: IdMap) -> IdMap:
    """Return one id per 16-bit colour. An 8-bit colour that was saved with 16 keeps its id."""
    if rgb.min() < 0 or rgb.max() > 65535:
        raise LimitError("its colors have more than 16 bits")
    rgb = rgb.astype(np.uint16, copy=False)
    ids = _packed(rgb, 16)
    np.copyto(ids, _packed(rgb >> 8, 8), where=~(rgb % 257).any(2))
    return ids


def _packed(rgb: IdMap, bits: int) -> IdMap:
    ids = np.ones(rgb.shape[:2], np.int32 if bits == 8 else np.int64)
    for channel in np.moveaxis(rgb, 2, 0):
        ids <<= bits
        ids |= channel
    return ids


def _is_background(ids: IdMap) -> NDArray[np.bool_]:
    """Flag black, or without any, the most common colour of the border."""
    if (is_black := ids == _COLOUR).any():
        return np.asarray(is_black)
    border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
    colours, counts = np.unique(border, return_counts=True)
    return np.asarray(ids == colours[counts.argmax()])
