"""Turning a model name, a preset and the data into run settings."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from detsan.datasets import PixelConversion
from detsan.training.data.selection import Selection
from detsan.training.finetuning import for_classes
from detsan.training.models import COCO_MAX_DETECTIONS
from detsan.training.presets import rcnn, yolo
from detsan.training.presets.choices import Choices
from detsan.training.presets.framing import describe_images
from detsan.training.settings import Category, RunSettings

__all__ = ["Choices", "resolve"]

_DEPTH_SAMPLES = 100
_RECIPES = {
    ("rcnn", "small"): rcnn.small,
    ("rcnn", "full"): rcnn.full,
    ("yolo", "small"): yolo.small,
    ("yolo", "full"): yolo.full,
}


def resolve(choices: Choices, selection: Selection) -> RunSettings:
    dataset, options = selection.dataset, choices.options
    recipe = _RECIPES[choices.model.family, choices.preset](choices, selection)
    detector, size, tiling = recipe.detector, recipe.framing.image_size, recipe.framing.tiling
    if earlier := choices.earlier:  # its weights fit only its own architecture
        detector = for_classes(earlier.detector, len(dataset.class_names))
    images = np.concatenate([selection.split.train, selection.split.validation])
    if (
        most := selection.most_objects(images, tiling.side if tiling else None)
    ) > COCO_MAX_DETECTIONS:
        detector = detector.with_room_for(most)
    overrides = {
        "accumulate": options.accumulate,
        "learning_rate": options.learning_rate,
        "warmup_steps": options.warmup_steps,
        "max_gradient_norm": options.clip,
    }
    schedule = replace(recipe.schedule, **{k: v for k, v in overrides.items() if v is not None})
    return RunSettings(
        choices.model.name,
        choices.preset,
        str(dataset.root.resolve()),
        choices.seed,
        tuple(map(Category, dataset.category_ids, dataset.class_names)),
        size,
        recipe.augmentation,
        schedule,
        detector,
        ignore_masks=options.ignore_masks and str(Path(options.ignore_masks).resolve()),
        precision=choices.precision,
        ranks=choices.ranks,
        pixels=choices.pixels,
        deep_images=_has_deep_images(selection, choices.pixels),
        tiling=tiling,
        usual_image=describe_images(selection, size),
        groups_twins=True,
        options=replace(
            options, model=choices.model.name, preset=choices.preset, seed=choices.seed
        ),
    )


def _has_deep_images(selection: Selection, conversion: PixelConversion) -> bool | None:
    """Whether a sample of the training images has more than 8 bits, or None if only some do."""
    rows = selection.split.train[:: len(selection.split.train) // _DEPTH_SAMPLES + 1]
    depths = {conversion.header(selection.dataset.image_path(row)).is_deep for row in rows}
    return depths.pop() if len(depths) == 1 else None
