"""Building batches from any Dataset. A bad sample is skipped, and does not end the run."""

import json
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset

from detsan.crashlogs.exceptions import finding_for_exception, kinds_of
from detsan.datasets.pixels import UnreadableImageError
from detsan.detection.targets import Classes
from detsan.detection.targets.batch import check_batch
from detsan.detection.targets.objects import Contract
from detsan.findings import Finding
from detsan.sanitizer.attribution.naming import SampleNames
from detsan.sanitizer.recording.readback import TorchArrays
from detsan.training.data.ordering import BatchKeys, BatchOrder, BatchSampler
from detsan.training.data.samples import Samples
from detsan.training.devices import Loader, start_method
from detsan.training.models import Target

_SKIPPED = "The sample was skipped, and training continued."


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
        for row, place in zip_longest(keys, keys.places, fillvalue=0):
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

    def train_dataloader(self) -> Loader:
        return self._loader("train", *self._train, self.start)

    def val_dataloader(self) -> Any:
        return self._loader("val", *self._validation, (0, 0)) if self._validation else []

    def on_exception(self, exception: BaseException) -> None:
        """Lightning ends the workers only after moving the model, which a failed GPU refuses."""
        self.teardown("")

    def teardown(self, stage: str) -> None:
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
