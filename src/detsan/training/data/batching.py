"""Building batches from any Dataset. A bad sample is skipped, and does not end the run.

The order of the samples, and their ranks, depend only on the seed and the epoch.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from detsan.crashlogs.exceptions import finding_for_exception, kinds_of
from detsan.datasets.pixels import UnreadableImageError
from detsan.detection.arrays import Flags, Integers
from detsan.detection.targets import Classes
from detsan.detection.targets.batch import check_batch
from detsan.detection.targets.objects import Contract
from detsan.findings import Finding
from detsan.sanitizer.attribution.naming import SampleNames
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.training.data.samples import Samples
from detsan.training.devices import Loader, start_method
from detsan.training.models import Target

_BATCHES_PER_IMAGE_SIZE = 10

_SKIPPED = "The sample was skipped, and training continued."


class BatchKeys(list[int]):
    """The sample indices of one batch, and how to load them."""

    epoch: int | None = None  # None for no augmentation
    longer_side: int | None = None
    places: Sequence[int] = ()  # in `BatchOrder.rows`, which tell the crops of one image apart


@dataclass(frozen=True)
class BatchOrder:
    rows: Integers
    batch_size: int
    seed: int | None = None  # None keeps the order, as validation does
    is_wide: Flags | None = None  # per row; grouping by aspect ratio saves padding
    longer_sides: Sequence[int] = ()

    def batches_per_rank(self, ranks: int) -> int:
        return math.ceil(math.ceil(len(self.rows) / self.batch_size) / ranks)

    def batches(self, epoch: int, rank: int, ranks: int) -> list[BatchKeys]:
        """Return one rank's batches. The first ones repeat, so that all ranks get as many."""
        rng = np.random.default_rng((self.seed or 0, epoch))
        indices = (
            np.arange(len(self.rows)) if self.seed is None else rng.permutation(len(self.rows))
        )
        if self.is_wide is not None:
            indices = indices[np.argsort(self.is_wide[indices], kind="stable")]
        groups = np.split(indices, range(self.batch_size, len(indices), self.batch_size))
        shuffled = np.arange(len(groups)) if self.seed is None else rng.permutation(len(groups))
        count = self.batches_per_rank(ranks)
        chosen = [groups[n] for n in np.resize(shuffled, count * ranks)[rank::ranks]]
        batches = [BatchKeys(self.rows[places].tolist()) for places in chosen]
        sides = rng.choice(self.longer_sides, count).tolist() if self.longer_sides else None
        for number, keys in enumerate(batches):
            keys.places = chosen[number].tolist()
            keys.epoch = None if self.seed is None else epoch
            keys.longer_side = sides and sides[number // _BATCHES_PER_IMAGE_SIZE]
        return batches


class BatchSampler(DistributedSampler[BatchKeys]):
    """Yields `BatchKeys`. It is a DistributedSampler so that Lightning does not replace it."""

    def __init__(
        self, order: BatchOrder, rank: int, ranks: int, start: tuple[int, int] = (0, 0)
    ) -> None:
        """`start` is the epoch and the batch at which Lightning's epoch 0 begins."""
        self._order, self.rank, self.num_replicas, self._start = order, rank, ranks, start
        self.epoch, self.shuffle = 0, False

    def __iter__(self) -> Iterator[BatchKeys]:
        batches = self._order.batches(self._start[0] + self.epoch, self.rank, self.num_replicas)
        return iter(batches[len(batches) - len(self) :])

    def __len__(self) -> int:
        done = 0 if self.epoch else self._start[1]
        return self._order.batches_per_rank(self.num_replicas) - done


class LoadedBatch(NamedTuple):
    """The valid samples of one batch. It is empty if all of them were skipped."""

    images: list[Tensor]
    targets: list[Target]
    rows: list[int]  # their indices in the Dataset
    faults: list[str]  # a finding, as JSON, for each sample that was skipped


class BatchDataset(Dataset[LoadedBatch]):
    """Loads a whole batch for each `BatchKeys`. `samples` is a `Samples` or a user's Dataset."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples
        count = samples.class_count if isinstance(samples, Samples) else None
        self._contract = Contract(
            classes=Classes(count),
            required=("boxes", "labels"),
            optional=("masks",),
            image_max=None,
            torchvision=True,
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, keys: BatchKeys) -> LoadedBatch:
        batch = LoadedBatch([], [], [], [])
        for row, place in zip(keys, keys.places or [0] * len(keys), strict=False):
            try:
                image, target = self._load(row, place, keys)
                fault = self._find_fault(image, target)
            except Exception as error:
                fault = _finding_for(error)
            if fault:
                sample = SampleNames().name(self.samples, row)
                fault = replace(fault, severity="warning", samples=(sample,), notes=(_SKIPPED,))
                batch.faults.append(json.dumps(fault.to_dict()))
            else:
                batch.images.append(image)
                batch.targets.append(target)
                batch.rows.append(row)
        return batch

    def _load(self, row: int, place: int, keys: BatchKeys) -> tuple[Tensor, Target]:
        if isinstance(self.samples, Samples):
            return self.samples.load(row, keys.epoch, keys.longer_side, place)
        image, target = self.samples[row]
        return image, target

    def _find_fault(self, image: Tensor, target: Target) -> Finding | None:
        """Find a fault that would crash the model or give NaN. The sanitizer reports others."""
        checked = check_batch([image], [target], self._contract, TorchArrays(deferred=False))
        findings = (finding for finding, _ in checked.findings)
        return next((f for f in findings if f.severity == "error" or f.rule == "image-range"), None)


class BatchDataModule(LightningDataModule):
    """The training and validation loaders. All ranks get the same number of batches."""

    def __init__(
        self, train: tuple[Any, BatchOrder], validation: tuple[Any, BatchOrder] | None, workers: int
    ) -> None:
        super().__init__()
        self._train, self._validation, self._workers = train, validation, workers
        self.start = (0, 0)  # the epoch and the batch to start from
        self._loaders: dict[str, Loader] = {}
        self._limit_val_batches: float | None = None  # the Trainer's own, while it is replaced

    def setup(self, stage: str) -> None:
        """Turn validation off if there is none. Lightning warns of an empty or a missing loader."""
        if stage == "fit" and self.trainer and not self._validation:
            self._limit_val_batches = self.trainer.limit_val_batches
            self.trainer.limit_val_batches = 0

    def train_dataloader(self) -> Loader:
        return self._loader("train", *self._train, self.start)

    def val_dataloader(self) -> Any:
        return self._loader("val", *self._validation, (0, 0)) if self._validation else []

    def on_exception(self, exception: BaseException) -> None:
        """Lightning ends the workers only after moving the model, which a failed GPU refuses."""
        self.teardown("")

    def teardown(self, stage: str) -> None:
        if self.trainer and self._limit_val_batches is not None:
            self.trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None
        while self._loaders:
            self._loaders.popitem()[1].stop_workers()

    def _loader(self, name: str, samples: Any, order: BatchOrder, start: tuple[int, int]) -> Loader:
        """Return the same loader in every epoch, so that its workers can stay."""
        trainer = self.trainer
        if name not in self._loaders:
            rank_and_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
            sampler = BatchSampler(order, *rank_and_size, start)
            is_ours = isinstance(samples, Samples)
            is_rehearsal = is_ours and trainer and isinstance(trainer.limit_train_batches, int)
            workers = 0 if is_rehearsal and start_method() == "spawn" else self._workers
            self._loaders[name] = Loader(BatchDataset(samples), sampler, workers, is_ours)
        self._loaders[name].set_epoch(trainer.current_epoch if trainer else 0)
        return self._loaders[name]


def _finding_for(error: Exception) -> Finding:
    if isinstance(error, UnreadableImageError):
        return Finding("image-unreadable" if error.path.exists() else "image-missing", str(error))
    return finding_for_exception(kinds_of(error), str(error), while_loading=True)
