"""Finding out which images of a dataset an earlier run trained and validated on."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detsan.datasets import Dataset, Split, split_for_training
from detsan.datasets.check import TrainableSubset
from detsan.detection.targets.objects import Flags
from detsan.errors import DetsanError
from detsan.findings import Report, counted
from detsan.training.settings import RunSettings
from detsan.training.splits.stored import Entry, RunImages, decode_split, locate
from detsan.training.storage.run_folder import RunFolder

_IF_UNCHANGED = "it is right only if no image was"


class SplitUnknownError(DetsanError):
    """A run did not store its split, and its dataset has changed, so its seed gives another."""


@dataclass(frozen=True)
class EarlierRun:
    settings: RunSettings
    entries: list[Entry] | None  # None for a run from before splits were stored
    folder: RunFolder | None  # None if its weights were moved out of it

    @classmethod
    def of(cls, weights: Path, settings: RunSettings, split: str | None) -> "EarlierRun":
        """`split` is what the file `weights` holds. Without one, its run folder may have it."""
        folder = RunFolder(weights.parent)
        is_in_folder = folder.has_settings(settings)
        if split is None and is_in_folder and folder.split.is_file():
            return cls(settings, decode_split(folder.split.read_bytes(), folder.split), folder)
        entries = None if split is None else decode_split(split, weights)
        return cls(settings, entries, folder if is_in_folder else None)

    def is_at(self, dataset: Dataset) -> bool:
        """Whether `dataset` lies where the run's dataset did."""
        return dataset.root.resolve() == Path(self.settings.dataset)

    def images_in(
        self, dataset: Dataset, subset: TrainableSubset, *, is_same_dataset: bool = False
    ) -> RunImages:
        """Find the run's images. `is_same_dataset` says that it may only have been moved."""
        is_same_dataset = is_same_dataset or self.is_at(dataset)
        if self.entries is not None:
            return locate(self.entries, dataset, trust_names=is_same_dataset)
        if is_same_dataset:
            return self._drawn_again(dataset, subset)
        none = np.zeros(0, np.int64)
        remark = (
            "this run did not store its split, so it is not known if it trained on these images"
        )
        return RunImages(none, none, remark=remark)

    def _drawn_again(self, dataset: Dataset, subset: TrainableSubset) -> RunImages:
        """Draw the split as the run did, and check it against the sizes that the run reported."""

        def draw(usable: Flags) -> Split:
            groups = subset.twin_groups if self.settings.groups_twins else None
            return split_for_training(dataset, usable, self.settings.seed, groups)

        split = draw(subset.usable_images)
        images = RunImages(split.train, split.validation)
        sizes = _reported_sizes(self.folder) if self.folder else None
        if not is_held_out(dataset, subset, split):
            if sizes and sizes[1] != len(split.validation):
                before = counted(sizes[1], "image")
                return replace(
                    images, remark=f"the val split has changed: the run had {before} in it"
                )
            return images
        remark = "this run did not store its split, so it is drawn again from the run's seed"
        if not (self.folder and sizes):
            return replace(images, remark=f"{remark}: {_IF_UNCHANGED} added, removed or renamed")
        count = len(split.train) + len(split.validation)
        if count > sum(sizes):
            added = _newest(dataset, split, count - sum(sizes), self.folder.settings)
            split = draw(subset.usable_images & ~added)
            remark += f", without the {counted(count - sum(sizes), 'image')} of a later date"
        if (len(split.train), len(split.validation)) != sizes:
            raise SplitUnknownError(
                f"the images that {self.folder.path} held out are not known: it did not store "
                f"them, and {dataset.root} has changed since. The run had {sum(sizes):,} images, "
                f"and there are now {count:,}. Restore the dataset"
            )
        remark += f": {_IF_UNCHANGED} renamed or replaced"
        return RunImages(split.train, split.validation, remark=remark)


def is_held_out(dataset: Dataset, subset: TrainableSubset, split: Split) -> bool:
    """Whether the validation images were drawn at random, and are not the dataset's own."""
    own = dataset.splits.get("val", split.validation[:0])
    return not np.array_equal(own[subset.usable_images[own]], split.validation)


def _reported_sizes(folder: RunFolder) -> tuple[int, int] | None:
    try:
        summary = Report.read(folder.findings).summary
        return summary["train_images"], summary["validation_images"]
    except (DetsanError, KeyError):
        return None


def _newest(dataset: Dataset, split: Split, count: int, start: Path) -> Flags:
    """Flag the `count` newest images, if they are newer than all others and than file `start`."""
    rows = np.union1d(split.train, split.validation)
    times = np.array([os.path.getmtime(dataset.image_path(row)) for row in rows])
    limit = max(np.sort(times)[-count - 1], os.path.getmtime(start))
    return np.isin(np.arange(len(dataset.images)), rows[times > limit])
