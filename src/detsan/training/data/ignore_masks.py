"""A folder of masks that mark where nothing is known. Each is named after its image."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from detsan.datasets import Dataset, find_images
from detsan.datasets.pixels import opened
from detsan.errors import DetsanError
from detsan.targets.objects import Flags, Integers

_SHAPE_SLACK = 0.02  # a mask may be a smaller copy, but not of another shape


def match_ignore_masks(folder: Path, dataset: Dataset, size_hw: Integers) -> dict[int, Path]:
    """Each mask by its image's row. Every one is opened, so that none fails hours later."""
    if not folder.is_dir():
        raise DetsanError(f"there is no folder {folder} of ignore masks")
    by_stem = defaultdict(list)
    for mask in find_images(folder):
        by_stem[mask.stem].append(mask)
    matched = {}
    for row, file in enumerate(map(PurePosixPath, dataset.images.file)):
        if candidates := by_stem.get(file.stem):
            matched[row] = _nearest(candidates, folder, file)
            _require_shape(matched[row], size_hw[row])
    if not matched:
        stem = PurePosixPath(dataset.images.file[0]).stem
        raise DetsanError(f"no mask in {folder} has an image's name, such as {stem}.png")
    return matched


def read_ignore_mask(path: Path) -> Flags:
    """(H, W) at the file's own size."""
    with opened(path) as image:
        # JPEG turns zeros near an edge into small values.
        darkest = 127 if image.format == "JPEG" else 0
        values = np.atleast_3d(np.asarray(image)) > darkest
        if image.mode in ("RGBA", "LA"):
            colour, opaque = values[..., :-1].any(2), values[..., -1]
            return np.asarray(colour if opaque.all() else opaque)  # painted on a clear layer
        return np.asarray(values.any(2))


def resize_region(region: Flags, size_hw: tuple[int, int]) -> Flags:
    """A pixel that is ignored in part is ignored, so that no thin region is lost."""
    if region.shape == size_hw:
        return region
    plane = Image.fromarray(region.astype(np.float32)).resize(size_hw[::-1], Image.Resampling.BOX)
    return np.asarray(plane) > 0


def _nearest(candidates: list[Path], folder: Path, image: PurePosixPath) -> Path:
    """Where splits repeat a name, the mask whose folders are most like the image's."""
    likeness = [len(set(c.relative_to(folder).parts[:-1]) & set(image.parts)) for c in candidates]
    best = [c for c, like in zip(candidates, likeness, strict=True) if like == max(likeness)]
    if len(best) > 1:
        raise DetsanError(f"both {best[0]} and {best[1]} may be the ignore mask of {image}")
    return best[0]


def _require_shape(mask: Path, image_hw: Integers) -> None:
    (height, width), (image_height, image_width) = read_ignore_mask(mask).shape, image_hw
    if abs(width * image_height - height * image_width) > _SHAPE_SLACK * width * image_height:
        raise DetsanError(
            f"{mask} is {width} x {height}, but its image is {image_width} x {image_height}"
        )
