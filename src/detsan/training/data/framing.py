"""Choosing what the model is shown in training: whole images, or crops of large ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detsan.training.data.selection import Selection
from detsan.training.models import ObjectSizes
from detsan.training.options import Options
from detsan.training.settings import ImageSize, Tiling, UsualImage

_TOO_SMALL_OBJECT_PX = 8  # two cells of the finest feature map
_MIN_TILED_SIDE_PX = 800  # the published recipes resize ordinary photographs whole
_MIN_GAIN = 1.5  # how much larger objects must be in a tile than in the whole image
_SMALL_TILE_PX = (320, 640)  # at the model's input. Small crops give more steps for the same work
_SHORT_EPOCH_CROPS = 96


class Framing(NamedTuple):
    image_size: ImageSize
    tiling: Tiling | None
    sizes: ObjectSizes  # at the model's input
    samples: int  # per epoch
    pixels: float  # per epoch, if the input's limits are the same for both sides


def choose_framing(
    options: Options, selection: Selection, fixed: ImageSize | None, *, short: bool
) -> Framing:
    """`fixed` is the input size that the recipe sets, or None to fit one to the objects.

    A `short` run takes fewer crops per epoch, so that it has several epochs.
    """
    sizes, train = selection.object_sizes(), selection.split.train
    sizes_hw = selection.subset.image_size_hw[train]
    if options.image_size:
        fixed = ImageSize(options.image_size, options.image_size)
    whole = fixed or ImageSize(sizes.image_side(), sizes.image_side())
    tiling = _tiling(options.tile, sizes, fixed)
    if options.tile == 0 or not (options.tile or _needs_tiles(selection, sizes, whole, tiling)):
        pixels = float(np.sum(whole.longer**2 * sizes_hw.min(1) / sizes_hw.max(1)))
        return Framing(whole, None, sizes.at(whole.longer), len(train), pixels)
    if short:
        coverage = min(1.0, _SHORT_EPOCH_CROPS / int(tiling.crop_counts(sizes_hw).sum()))
        tiling = Tiling(tiling.side, tiling.overlap, tiling.scale, coverage)
    side, counts = round(tiling.side * tiling.scale), tiling.crop_counts(sizes_hw)
    return Framing(
        fixed or ImageSize(side, side),
        tiling,
        replace(
            sizes,
            sizes_hw=np.minimum(sizes.sizes_hw * tiling.scale, side),
            max_per_image=selection.most_objects(train, tiling.side),
        ),
        samples=int(counts.sum()),
        pixels=float(counts @ np.minimum(sizes_hw, tiling.side).prod(1)) * tiling.scale**2,
    )


def describe_images(selection: Selection, image_size: ImageSize) -> UsualImage:
    sizes_hw, split = selection.subset.image_size_hw, selection.split
    by_side = split.train[np.argsort(sizes_hw[split.train].max(1), kind="stable")]
    sizes = selection.object_sizes()
    size_hw = selection.size_hw(by_side[len(by_side) // 2])
    sizes = sizes.at(max(size_hw))
    every_size = np.unique(sizes_hw[[*split.train, *split.validation]], axis=0).tolist()
    return UsualImage(
        size_hw,
        objects=len(sizes.labels) / len(split.train),
        object_side=float(np.median(np.sqrt(sizes.sizes_hw.prod(1)))),
        large_object_side=sizes.large_side(),
        lowest_scale=min(image_size.scale(*each) for each in every_size),
    )


def _tiling(tile: int | None, sizes: ObjectSizes, fixed: ImageSize | None) -> Tiling:
    """Choose tiles in which small objects stay visible, and large ones fit."""
    scale, large = sizes.visible_scale(), sizes.large_side()
    if fixed:
        side = fixed.shorter
    elif tile:
        side = max(64, round(tile * scale))
    else:
        side = 32 * round(np.clip(4 * large * scale, *_SMALL_TILE_PX) / 32)
    tile = tile or round(max(side / scale, 2 * large))
    return Tiling.around(large, tile, side / tile)


def _needs_tiles(
    selection: Selection, sizes: ObjectSizes, whole: ImageSize, tiling: Tiling
) -> bool:
    images = selection.dataset.objects.image[selection.objects_in(selection.split.train)]
    size_hw = np.median(selection.subset.image_size_hw[images], axis=0).tolist()
    scale = whole.scale(*size_hw)
    return (
        sizes.at(round(max(size_hw) * scale)).small_side() < _TOO_SMALL_OBJECT_PX
        and max(size_hw) > _MIN_TILED_SIDE_PX
        and tiling.scale >= _MIN_GAIN * scale
    )
