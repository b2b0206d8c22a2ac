"""Recognizes split names, and chooses the train and validation splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from detsan.datasets.table import Dataset
from detsan.detection.arrays import Flags, Integers
from detsan.errors import DetsanError
from detsan.findings import counted

UNSPLIT = "unsplit"  # the images that are in no split

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    """Two disjoint, non-empty sets of image rows. `note` explains any automatic choice."""

    train: Integers
    validation: Integers
    note: str = ""


def split_named(names: Iterable[str]) -> str | None:
    """Return the split in the first name that has one: "val" for instances_val2017."""
    for name in names:
        for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)):
            if split := SPLIT_OF_WORD.get(word.lower()):
                return split
    return None


def split_for_training(
    dataset: Dataset, usable: Flags | None = None, seed: int = 0, groups: Integers | None = None
) -> Split:
    """Return the dataset's train and val splits, or hold out a seeded random 20% for validation.

    `usable` flags the images to choose from. The test split is used only if there is no other.
    Images with the same value in `groups`, (M,), are held out together.
    """
    splits = {
        name: rows if usable is None else rows[usable[rows]]
        for name, rows in dataset.splits.items()
    }
    nothing = np.zeros(0, np.int64)
    train, validation, test, rest = (
        splits.get(n, nothing) for n in ("train", "val", "test", UNSPLIT)
    )
    if "train" not in splits:
        return _choose(dataset, rest, validation, test, seed, groups)
    split = _choose(dataset, train, validation, test, seed, groups)
    unused = f"no split lists {counted(len(rest), 'image')}, so training does not use them"
    notes = (split.note, unused if len(rest) else "")
    return replace(split, note="; ".join(filter(None, notes)))


def _choose(
    dataset: Dataset,
    train: Integers,
    validation: Integers,
    test: Integers,
    seed: int,
    groups: Integers | None,
) -> Split:
    train_only = np.setdiff1d(train, validation)
    if len(train_only) and len(validation):
        shared = len(train) - len(train_only)
        note = f"{counted(shared, 'image')} in both train and val: kept for validation only"
        return Split(train_only, validation, note if shared else "")
    if len(train):
        same = len(validation) > 0
        reason = "every training image is also in val" if same else "there is no validation split"
        return _hold_out(dataset, train, seed, groups, reason)
    rows = validation if len(validation) else test
    return _hold_out(dataset, rows, seed, groups, "there are no training images")


def _hold_out(
    dataset: Dataset, rows: Integers, seed: int, groups: Integers | None, reason: str
) -> Split:
    if len(rows) < 2:
        raise DetsanError(
            f"{dataset.root} has {counted(len(rows), 'usable image')} to train on; "
            "training and validation each need at least one"
        )
    note = ""
    if groups is not None and len(np.unique(groups[rows])) < 2:
        groups, note = None, "; they all show one picture, so the validation score means little"
    group_of = np.arange(len(dataset.images)) if groups is None else groups
    pictures = rows[np.sort(np.unique(group_of[rows], return_index=True)[1])]
    if len(pictures) < len(rows):
        note = "; copies of one picture stay on one side"
    shuffled = group_of[np.random.default_rng(seed).permutation(pictures)]
    # Split images with objects separately, so that neither side gets only background images.
    shows_objects = np.isin(shuffled, group_of[np.intersect1d(rows, dataset.objects.image)])
    annotated, backgrounds = shuffled[shows_objects], shuffled[~shows_objects]
    if len(annotated) < 2:
        annotated, backgrounds = shuffled[np.argsort(shows_objects)], shuffled[:0]
    held_groups = np.union1d(
        annotated[: max(1, round(len(annotated) * _VALIDATION_SHARE))],
        backgrounds[: round(len(backgrounds) * _VALIDATION_SHARE)],
    )
    held = np.unique(rows[np.isin(group_of[rows], held_groups)])
    share = f"{len(held):,} of {len(rows):,} images are held out with seed {seed}"
    return Split(np.setdiff1d(rows, held), held, f"{reason}, so {share}{note}")
