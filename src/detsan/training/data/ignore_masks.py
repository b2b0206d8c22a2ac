"""Reading ignore masks, which mark unlabelled areas. Each has the name of its image."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from detsan.datasets import Dataset, find_images
from detsan.datasets.images.files import opened_mask
from detsan.detection.targets.objects import Flags, Integers
from detsan.errors import DetsanError

_ASPECT_TOLERANCE = 0.02  # a mask may be smaller than its image, but must have its aspect ratio


def match_ignore_masks(folder: Path, dataset: Dataset, size_hw: Integers) -> dict[int, Path]:
    """Return the mask of each image row. All are opened now, so that none fails hours later."""
    if not folder.is_dir():
        raise DetsanError(f"there is no folder {folder} of ignore masks")
    by_stem = defaultdict(list)
    for mask in find_images(folder):
        by_stem[mask.stem].append(mask)
    matched = {}
    for row, file in enumerate(map(PurePosixPath, dataset.images.file)):
        if candidates := by_stem.get(file.stem):
            matched[row] = _closest_by_folder(candidates, folder, file)
            _require_aspect_ratio(matched[row], size_hw[row])
    if not matched:
        stem = PurePosixPath(dataset.images.file[0]).stem
        raise DetsanError(f"no mask in {folder} has an image's name, such as {stem}.png")
    return matched


def read_ignore_mask(path: Path) -> Flags:
    """Return the mask as (H, W) booleans, at the size of the file."""
    with opened_mask(path) as mask:
        # JPEG turns zeros near an edge into small values.
        threshold = 127 if getattr(mask, "format", None) == "JPEG" else 0
        values = np.atleast_3d(np.asarray(mask)) > threshold
        if values.shape[2] in (2, 4) and getattr(mask, "mode", None) != "CMYK":
            colour, opaque = values[..., :-1].any(2), values[..., -1]
            return np.asarray(colour if opaque.all() else opaque)  # drawn on a transparent layer
        return np.asarray(values.any(2))


def resize_region(region: Flags, size_hw: tuple[int, int]) -> Flags:
    """Resize an ignore region. A partly ignored pixel is ignored, so thin regions are kept."""
    if region.shape == size_hw:
        return region
    plane = Image.fromarray(region.astype(np.float32)).resize(size_hw[::-1], Image.Resampling.BOX)
    return np.asarray(plane) > 0


def _closest_by_folder(candidates: list[Path], folder: Path, image: PurePosixPath) -> Path:
    """Choose among masks of the same name: the one that shares most folder names with the image."""
    shared = [len(set(c.relative_to(folder).parts[:-1]) & set(image.parts)) for c in candidates]
    best = [c for c, count in zip(candidates, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        raise DetsanError(f"both {best[0]} and {best[1]} may be the ignore mask of {image}")
    return best[0]


def _require_aspect_ratio(mask: Path, image_hw: Integers) -> None:
    (height, width), (image_height, image_width) = read_ignore_mask(mask).shape, image_hw
    if abs(width * image_height - height * image_width) > _ASPECT_TOLERANCE * width * image_height:
        raise DetsanError(
            f"{mask} is {width} x {height}, but its image is {image_width} x {image_height}"
        )
