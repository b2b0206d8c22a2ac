"""Choosing images so that weights are not validated on what they were trained on."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from detsan.datasets import Dataset, Split, split_for_training
from detsan.datasets.check import TrainableSubset
from detsan.detection.targets.objects import Integers
from detsan.errors import DetsanError
from detsan.findings import counted
from detsan.training.splits.earlier import EarlierRun, SplitUnknownError, is_held_out
from detsan.training.splits.stored import RunImages


def resumed_split(dataset: Dataset, subset: TrainableSubset, run: RunImages) -> Split:
    """Keep every image of the run on its side. New images can only join training."""
    train, validation = _usable(subset, run.train), _usable(subset, run.validation)
    for name, rows in (("validation", validation), ("training", train)):
        if not len(rows):
            raise DetsanError(
                f"{dataset.root} has none of the run's {name} images. "
                "To train on other data, start a new run with --weights"
            )
    today = split_for_training(dataset, subset.usable_images)
    new = np.setdiff1d(np.union1d(today.train, today.validation), np.union1d(train, validation))
    joining = new if is_held_out(dataset, subset, today) else np.intersect1d(new, today.train)
    joining = np.setdiff1d(joining, _with_copies(subset, run.validation))
    notes = [
        *_changes(subset, run),
        _about(dataset, joining, "new image", "added to training"),
        _about(
            dataset,
            np.setdiff1d(new, joining),
            "new image",
            "left unused, to keep validation as it was",
        ),
    ]
    return Split(np.union1d(train, joining), validation, _joined(notes))


def new_split(
    dataset: Dataset, subset: TrainableSubset, seed: int = 0, earlier: EarlierRun | None = None
) -> Split:
    """Split a new run's dataset. What its starting weights were trained on is not held out."""
    split = split_for_training(dataset, subset.usable_images, seed, subset.twin_groups)
    if earlier is None:
        return split
    try:
        run = earlier.images_in(dataset, subset)
    except SplitUnknownError:
        note = "the starting weights may have been trained on some of them, which raises the AP"
        return replace(split, note=_joined([split.note, note]))
    trained = _with_copies(subset, run.train)
    if len(trained) and is_held_out(dataset, subset, split):
        split = _hold_out_unseen(dataset, subset, seed, split, run) or split
    seen = np.intersect1d(split.validation, run.train)
    note = _about(
        dataset,
        seen,
        "validation image",
        "from the earlier run's training set, which raises the AP",
    )
    return replace(split, note=_joined([split.note, note]))


def evaluated_images(
    dataset: Dataset, subset: TrainableSubset, name: str | None, earlier: EarlierRun
) -> tuple[Split, bool]:
    """Choose the images to evaluate, and say whether they come from the run's own dataset.

    They are the split `name`, or else the run's validation images, or else "val", or else all.
    In the result, `train` holds those of them that the run trained on.
    """
    if name not in (None, "all", *dataset.splits):
        raise DetsanError(
            f"{dataset.root} has no split {name!r}; it has {', '.join(dataset.splits)}"
        )
    rows = _usable(subset, dataset.splits.get(name or "val", np.arange(len(dataset.images))))
    try:
        run = earlier.images_in(dataset, subset)
    except SplitUnknownError as error:
        if name is None:
            raise DetsanError(f"{error}, or choose the images with --split") from None
        return Split(rows[:0], rows), False
    seen = np.intersect1d(rows, run.train)
    new = np.setdiff1d(rows, np.union1d(run.train, run.validation))
    # It is the run's dataset if most of the run's validation images are there. In the run's own
    # folder one is enough, unless most images are new: that is another annotation file.
    is_remainder = earlier.is_at(dataset) and len(run.train) + len(run.validation) >= len(new)
    needed = 0 if is_remainder else sum(entry.is_validation for entry in run.missing)
    is_run_dataset = name is None and len(run.validation) > needed
    notes = _changes(subset, run) if is_run_dataset else [run.remark]
    if is_run_dataset and (earlier.is_at(dataset) or len(seen)):
        option = f"--split {'val' if 'val' in dataset.splits else 'all'}"
        notes.append(_about(dataset, new, "new image", f"left out, unless you pass {option}"))
        rows, seen = _usable(subset, run.validation), seen[:0]
    elif is_run_dataset:  # a copy of it, with a val split that the run did not train on
        notes.append(_about(dataset, new, "new image", "evaluated too"))
    notes.append(_about(dataset, seen, "image", "from the run's training set, which raises the AP"))
    return Split(seen, rows, _joined(notes)), is_run_dataset


def _hold_out_unseen(
    dataset: Dataset, subset: TrainableSubset, seed: int, drawn: Split, run: RunImages
) -> Split | None:
    """Hold out the earlier run's validation images, and the usual share of the new images."""
    rows = np.union1d(drawn.train, drawn.validation)
    unseen = np.setdiff1d(rows, _with_copies(subset, run.train))
    kept = np.intersect1d(unseen, _with_copies(subset, run.validation))
    is_new = np.isin(np.arange(len(dataset.images)), np.setdiff1d(unseen, kept))
    held = kept
    with suppress(DetsanError):  # too few to split
        held = np.union1d(
            kept, split_for_training(dataset, is_new, seed, subset.twin_groups).validation
        )
    if not np.isin(dataset.objects.image[subset.usable_objects], held).any():
        return None
    note = (
        f"{len(held):,} of {len(rows):,} images are held out: {len(kept):,} that the earlier run "
        f"validated on, and {len(held) - len(kept):,} that are new to it"
    )
    return Split(np.setdiff1d(rows, held), held, note)


def _changes(subset: TrainableSubset, run: RunImages) -> list[str]:
    """Describe what has happened to a run's images since."""
    gone = [entry.file for entry in run.missing if entry.is_validation]
    invalid = int((~subset.usable_images[run.validation]).sum())
    differs = "so the AP is not comparable with the run's"
    return [
        run.remark,
        _listed(gone, "validation image", f"no longer in the dataset, {differs}"),
        f"{counted(invalid, 'validation image')} cannot be used now, {differs}" if invalid else "",
        _listed(
            [e.file for e in run.missing if not e.is_validation],
            "training image",
            "no longer in the dataset",
        ),
        _listed(run.renamed, "image", "renamed, and kept on the same side of the split"),
        _listed(run.changed, "image", "changed, and kept on the same side of the split"),
    ]


def _usable(subset: TrainableSubset, rows: Integers) -> Integers:
    return rows[subset.usable_images[rows]]


def _with_copies(subset: TrainableSubset, rows: Integers) -> Integers:
    return np.flatnonzero(np.isin(subset.twin_groups, subset.twin_groups[rows]))


def _about(dataset: Dataset, rows: Integers, noun: str, state: str) -> str:
    return _listed([dataset.images.file[row] for row in rows], noun, state)


def _listed(files: list[str], noun: str, state: str) -> str:
    """Write a note such as "2 images (a.png, ...) are renamed", or "" if there are no files."""
    if not files:
        return ""
    more, verb = (", ...", "are") if len(files) > 1 else ("", "is")
    return f"{counted(len(files), noun)} ({files[0]}{more}) {verb} {state}"


def _joined(notes: list[str]) -> str:
    return "; ".join(filter(None, notes))
