"""Assigning samples to batches and ranks. The order depends only on the seed and the epoch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import DistributedSampler

from detsan.detection.arrays import Flags, Integers

_BATCHES_PER_IMAGE_SIZE = 10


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
