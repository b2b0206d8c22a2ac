"""Where the run is: its pass over a loader, its epoch and its step."""

import os
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch.utils.data import default_collate


class StepInfo(TypedDict, total=False):
    phase: str | None
    epoch: int | None
    step: int | None
    rank: int | None


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader. It does not hold the loader, as that would keep workers alive."""

    loader_id: int
    dataset: Any
    batched: bool
    keeps_order: bool  # it uses torch's own collate function, which neither sorts nor drops
    prefetched: int  # the number of batches that its workers may hold
    served: int = 0
    drawn: int = 0
    in_flight: dict[int, Any] = field(default_factory=dict)  # the sampler's indices, by task
    exhausted: bool = False
    is_regrouped: bool = False  # it streams single samples, from which the script makes batches
    # Both are set at its first backward pass, so a pass that only reads a batch is not an epoch.
    epoch: int | None = None
    first_step: int = 0

    @classmethod
    def over(cls, loader: Any) -> "LoaderPass":
        return cls(
            id(loader),
            loader.dataset,
            batched=loader.batch_sampler is not None,
            keeps_order=loader.collate_fn is default_collate,
            prefetched=loader.num_workers * (loader.prefetch_factor or 2),
        )


@dataclass
class Totals:
    """What all the threads of a process have done."""

    steps: int = 0
    batches: int = 0
    samples: int = 0
    validated: int = 0  # model calls that do not train, since training began

    def counts(self) -> dict[str, int]:
        return {"steps": self.steps, "batches": self.batches, "samples": self.samples}


class Timeline:
    """Counts epochs and steps.

    An epoch is a pass over a loader that trains. A training step is one batch of such a pass,
    counted over the whole run. Without a loader, a step is a backward pass. In validation, steps
    count from the start of the pass.
    """

    def __init__(self, totals: Totals) -> None:
        self.current: LoaderPass | None = None
        self.steps = 0
        self._totals = totals
        self._training: LoaderPass | None = None
        self._learning: bool | None = None
        self._rank: int | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the script has loaded a batch, called a model or run a backward pass."""
        return self.current is not None or self.steps > 0 or self._learning is not None

    def batch_served(self, loader_pass: LoaderPass, size: int) -> None:
        if loader_pass is not self.current:
            self.current, self._learning = loader_pass, None
        loader_pass.served += 1
        self._totals.batches += 1
        self._totals.samples += size

    def model_called(self, learning: bool) -> None:
        self._learning = learning
        self._totals.validated += self.steps > 0 and not learning

    def backward_began(self) -> None:
        self._learning = True
        if self.current and self.current.epoch is None and not self.current.exhausted:
            self.current.epoch, self.current.first_step = self._next_epoch_and_step()
            self._training = self.current

    def backward_ended(self) -> None:
        self.steps += 1
        self._totals.steps += 1

    def step_info(
        self, loader_pass: LoaderPass | None = None, number: int | None = None
    ) -> StepInfo:
        """The phase, epoch, step and rank: now, or at batch `number` of a pass."""
        loader_pass = loader_pass or self.current
        rank = self.rank()
        # A prefetching loader is exhausted before the script trains on its last batch.
        is_training_batch = number is not None and loader_pass and loader_pass.epoch is not None
        if loader_pass is None or (loader_pass.exhausted and not is_training_batch):
            phase = None if self._learning is None else "train" if self._learning else "validation"
            return StepInfo(phase=phase, epoch=None, step=self.steps, rank=rank)
        if loader_pass.is_regrouped and self._learning:
            return StepInfo(phase="train", epoch=loader_pass.epoch, step=self.steps, rank=rank)
        number = max(loader_pass.served - 1, 0) if number is None else number
        if loader_pass.epoch is not None:
            step = loader_pass.first_step + number
            return StepInfo(phase="train", epoch=loader_pass.epoch, step=step, rank=rank)
        epoch, first_step = self._next_epoch_and_step()
        if self._learning:
            return StepInfo(phase="train", epoch=epoch, step=first_step + number, rank=rank)
        phase = None if self._learning is None else "validation"
        return StepInfo(phase=phase, epoch=max(epoch - 1, 0), step=number, rank=rank)

    def last_step_info(self) -> StepInfo:
        """Like `step_info`, but after a training pass has ended it gives that pass's last step."""
        step_info, last = self.step_info(), self.current
        if last and last.exhausted and last.epoch is not None:
            step_info["epoch"], step_info["step"] = last.epoch, last.first_step + last.served - 1
        return step_info

    def rank(self) -> int | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()
        elif self._rank is None and os.environ.get("RANK", "").isdigit():
            self._rank = int(os.environ["RANK"])
        return self._rank

    def _next_epoch_and_step(self) -> tuple[int, int]:
        last = self._training
        if last is None or last.epoch is None:
            return 0, 0
        return last.epoch + 1, last.first_step + last.served
