"""Separates mask files from images, and pairs each mask with its image."""

import re
from collections import defaultdict
from dataclasses import dataclass

from detsan.datasets.folders import Listing, folder_of, name_of, stem_of
from detsan.datasets.formats.reading.pairing import (
    IMAGE_FOLDER,
    folder_key,
    in_same_folders,
    pair,
    split_of,
)
from detsan.datasets.splits import SPLIT_OF_WORD
from detsan.errors import DetsanError

_MASK_FOLDER = re.compile(
    r"mask|segmentation|annot|label|instance|ground.?truth|(^|[\W_])(gt|segs?|anns?)($|[\W_])"
    r"|^gt(fine|coarse)$",
    re.IGNORECASE,
)
_MASK_WORD = r"(masks?|seg|segmentation|labels?|gt|inst|instances?)"
_MASK_AFFIX = re.compile(rf"[_\-. ]{_MASK_WORD}$|^{_MASK_WORD}[_\- ]", re.IGNORECASE)
_IMAGE_AFFIX = re.compile(r"[_\-. ](image|img|rgb)$|^(image|img)[_\- ]?", re.IGNORECASE)
_OBJECT_NUMBER = re.compile(rf"([_\-. ]{_MASK_WORD})?[_\-. ]\d+$", re.IGNORECASE)
_INSTANCE_FOLDER = re.compile(r"object|inst", re.IGNORECASE)
_CLASS_FOLDER = re.compile(r"class|semantic", re.IGNORECASE)


@dataclass(frozen=True)
class MaskLayout:
    """Which files are images, and which are their masks."""

    images: list[str]  # with or without masks
    id_maps: dict[str, str]  # per image: one file with all its objects
    object_files: dict[str, list[str]]  # per image: one file per object
    orphans: list[str]  # masks that have no image


def find_layout(listing: Listing) -> MaskLayout:
    masks = _prefer_instances([file for file in listing.images if _is_mask(file)])
    images = [file for file in listing.images if not _is_mask(file)]
    object_files = _owned_folders(masks, images)
    owned = {file for files in object_files.values() for file in files}
    free = [image for image in images if image not in object_files]
    id_maps = _pair_id_maps([mask for mask in masks if mask not in owned], free)

    unpaired = sorted(set(masks) - owned - set(id_maps.values()))
    if id_maps:
        _reject_second_masks(listing, id_maps, unpaired)
    by_stem = defaultdict(list)
    for image in free:
        if image not in id_maps:
            by_stem[split_of(image), stem_of(image)].append(image)
    orphans = []
    for mask in unpaired:
        owners = by_stem.get((split_of(mask), _OBJECT_NUMBER.sub("", _bare_stem(mask))), [])
        if len(owners) == 1:
            object_files.setdefault(owners[0], []).append(mask)
        else:
            orphans.append(mask)
    members = in_same_folders([*id_maps, *object_files], images)
    return MaskLayout(members, id_maps, object_files, in_same_folders(id_maps.values(), orphans))


def _is_mask(file: str) -> bool:
    for folder in reversed(folder_of(file).split("/")):
        if IMAGE_FOLDER.fullmatch(folder):
            break
        if _MASK_FOLDER.search(folder):
            return True
    return bool(_MASK_AFFIX.search(stem_of(file)))


def _bare_stem(mask: str) -> str:
    return _MASK_AFFIX.sub("", stem_of(mask), count=1)


def _prefer_instances(masks: list[str]) -> list[str]:
    """Drop the class maps that VOC and CVAT write next to their instance maps."""
    if not any(_INSTANCE_FOLDER.search(folder_of(mask)) for mask in masks):
        return masks
    return [mask for mask in masks if not _CLASS_FOLDER.search(folder_of(mask))]


def _pair_id_maps(masks: list[str], images: list[str]) -> dict[str, str]:
    """Pair masks with images by stem; then ignoring "_mask"; then also ignoring "_img"."""
    pairs: dict[str, str] = {}
    for stem in (stem_of, _bare_stem):
        unused = sorted(set(masks) - set(pairs.values()))
        pairs |= pair(unused, [image for image in images if image not in pairs], stem)
    bare = {
        f"{folder_of(image)}/{_IMAGE_AFFIX.sub('', stem_of(image), count=1)}.png": image
        for image in images
        if image not in pairs
    }
    unused = sorted(set(masks) - set(pairs.values()))
    return pairs | {bare[name]: mask for name, mask in pair(unused, [*bare], _bare_stem).items()}


def _owned_folders(masks: list[str], images: list[str]) -> dict[str, list[str]]:
    """Find the folders that hold one image's masks: ID/masks/ next to one image, or masks/ID/."""
    by_key, by_stem, folders = defaultdict(list), defaultdict(list), defaultdict(list)
    for image in images:
        by_key[folder_key(folder_of(image))].append(image)
        by_stem[split_of(image), stem_of(image)].append(image)
    for mask in masks:
        folders[folder_of(mask)].append(mask)
    owned: dict[str, list[str]] = {}
    for folder, files in folders.items():
        key = folder_key(folder)
        neighbors = by_key.get(key, [])
        # In a per-sample folder, mask_0.png next to image_0.png is only the first object.
        of_one_sample = len(neighbors) == 1 < len(files) and not _names_a_split(key)
        if not of_one_sample and _pair_id_maps(files, neighbors):
            continue
        owners = neighbors or by_stem.get((split_of(folder), name_of(folder)), [])
        if len(owners) == 1:
            owned.setdefault(owners[0], []).extend(files)
    return owned


def _names_a_split(key: tuple[str, ...]) -> bool:
    return not key or key[-1] in SPLIT_OF_WORD


def _reject_second_masks(listing: Listing, id_maps: dict[str, str], unpaired: list[str]) -> None:
    """Raise if two folders hold masks for the same images, since there is no way to choose."""
    used = set(map(folder_of, id_maps.values()))
    second_masks = _pair_id_maps(
        [mask for mask in unpaired if folder_of(mask) not in used], [*id_maps]
    )
    if second_masks:
        image, second = min(second_masks.items())
        raise DetsanError(
            f"{listing.root / image} has two masks, {id_maps[image]} and {second}. "
            "Keep one folder of masks in the dataset."
        )
