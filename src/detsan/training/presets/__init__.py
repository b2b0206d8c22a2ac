"""Turning a model's name, a preset and the data into settings."""

from detsan.training.presets import rcnn, yolo
from detsan.training.presets.choices import Choices
from detsan.training.selection import Selection
from detsan.training.settings import Category, RunSettings

__all__ = ["Choices", "resolve"]

_RECIPES = {
    ("rcnn", "small"): rcnn.small,
    ("rcnn", "full"): rcnn.full,
    ("yolo", "small"): yolo.small,
    ("yolo", "full"): yolo.full,
}


def resolve(choices: Choices, selection: Selection) -> RunSettings:
    dataset = selection.dataset
    return RunSettings(
        choices.model.name,
        choices.preset,
        str(dataset.root.resolve()),
        choices.seed,
        tuple(map(Category, dataset.category_ids, dataset.class_names)),
        *_RECIPES[choices.model.family, choices.preset](choices, selection),
        ignore_masks=str(choices.ignore_masks.resolve()) if choices.ignore_masks else None,
    )
