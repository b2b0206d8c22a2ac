"""Which samples make which batch on which rank. It follows from the seed and the epoch alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch.utils.data import DistributedSampler

from detsan.targets.objects import Flags, Integers

_BATCHES_AT_A_SIZE = 10


class BatchKeys(list[int]):
    """The indices of one batch, and how to draw them."""

    epoch: int | None = None  # None for no augmentation
    longer_side: int | None = None


@dataclass(frozen=True)
class BatchOrder:
    rows: Integers
    batch_size: int
    seed: int | None = None  # None keeps the order, as validation does
    is_wide: Flags | None = None  # of each row; batches of one shape need less padding
    longer_sides: Sequence[int] = ()

    def batches_per_rank(self, ranks: int) -> int:
        return math.ceil(math.ceil(len(self.rows) / self.batch_size) / ranks)

    def batches(self, epoch: int, rank: int, ranks: int) -> list[BatchKeys]:
        """Every rank gets as many: the first batches are dealt again to fill the last round."""
        rng = np.random.default_rng((self.seed or 0, epoch))
        places = np.arange(len(self.rows)) if self.seed is None else rng.permutation(len(self.rows))
        if self.is_wide is not None:
            places = places[np.argsort(self.is_wide[places], kind="stable")]
        dealt = np.split(self.rows[places], range(self.batch_size, len(places), self.batch_size))
        turns = np.arange(len(dealt)) if self.seed is None else rng.permutation(len(dealt))
        count = self.batches_per_rank(ranks)
        own = [
            BatchKeys(dealt[turn].tolist()) for turn in np.resize(turns, count * ranks)[rank::ranks]
        ]
        sides = rng.choice(self.longer_sides, count).tolist() if self.longer_sides else None
        for number, keys in enumerate(own):
            keys.epoch = None if self.seed is None else epoch
            keys.longer_side = sides and sides[number // _BATCHES_AT_A_SIZE]
        return own


class BatchSampler(DistributedSampler[BatchKeys]):
    """Being a DistributedSampler keeps Lightning from putting its own in its place."""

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
