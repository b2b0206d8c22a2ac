"""Where the run is: its job, its pass over a loader, its epoch and its step."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import add
from typing import Any, Literal, TypedDict

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from detsan.sanitizer import internals
from detsan.sanitizer.recording.samplers import Sampling
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.sweeps import TrialCounter
from detsan.sanitizer.runtime.ranks import launched_rank


class TrainedWeights:
    """The optimizers that have stepped in a job and the models that they train, all held weakly.

    It holds no reference to a parameter: even a weak one makes `torch.utils.swap_tensors` fail.
    """

    def __init__(self) -> None:
        self.has_stepped = False
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = (
            weakref.WeakValueDictionary()
        )
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._stamp = 0, 0  # one parameter's id, and its version after the latest step

    @property
    def is_alive(self) -> bool:
        return bool(self._optimizers or self._models)

    @property
    def is_in_training_mode(self) -> bool:
        return any(model.training for model in self._models.values())

    def add(self, optimizer: Optimizer, called: Iterable[nn.Module]) -> None:
        """Add an optimizer, and those of its step's modules that it trains."""
        self.has_stepped, self._optimizers[id(optimizer)] = True, optimizer
        trained = _parameter_ids(optimizer)
        for module in called:
            if not trained.isdisjoint(map(id, module.parameters())):
                self._models[id(module)] = module

    def stamp(self, optimizer: Optimizer) -> None:
        if weights := optimizer.param_groups[0]["params"]:
            self._stamp = id(weights[-1]), internals.version_of(weights[-1])

    def are_rewritten(self, optimizer: Optimizer) -> bool:
        """Whether the script has loaded or reset this optimizer's weights since the latest step."""
        weight_id, version = self._stamp
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        return any(id(w) == weight_id and internals.version_of(w) != version for w in weights)

    def has(self, trainee: Optimizer | nn.Module) -> bool:
        return id(trainee) in self._optimizers or id(trainee) in self._models

    def overlaps(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer has a parameter of this job."""
        known = {id(weight) for model in self._models.values() for weight in model.parameters()}
        known.update(*map(_parameter_ids, self._optimizers.values()))
        return not known.isdisjoint(_parameter_ids(optimizer))


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


# What a module call is for. "teacher" is any call without gradients inside a training step.
Phase = Literal["train", "teacher", "evaluation"]


class StepInfo(TypedDict, total=False):
    phase: str | None
    epoch: int | None
    step: int | None
    rank: int | None


_loader_ids: dict[int, int] = {}
_unused_ids = count()


def id_of_loader(loader: object) -> int:
    """A number that no other loader gets. Python gives a deleted object's `id` to a new one."""
    if (address := id(loader)) not in _loader_ids:
        _loader_ids[address] = next(_unused_ids)
        weakref.finalize(loader, _loader_ids.pop, address, None)
    return _loader_ids[address]


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader. It does not hold the loader, as that would keep workers alive."""

    loader_id: int
    iterator: Callable[[], object | None]  # a weak reference
    _dataset: Callable[[], Any]
    batched: bool
    keeps_order: bool  # it uses torch's own collate function, which neither sorts nor drops
    prefetched: int  # the number of batches that its workers may hold
    sampling: Sampling = field(default_factory=Sampling)
    served: int = 0
    in_flight: dict[int, Any] = field(default_factory=dict)  # the sampler's indices, by task
    stepped_at: int = -1  # the value of `served` at the latest optimizer step
    trained_at: int = -1  # and at the latest backward pass
    has_ended: bool = False  # checks have been told so
    is_used: bool = False  # a model was called while it was open
    exhausted: bool = False
    is_regrouped: bool = False  # it streams single samples, from which the script makes batches
    # Both are set at its first backward pass, so a pass that only reads a batch is not an epoch.
    epoch: int | None = None
    first_step: int = 0

    @classmethod
    def over(cls, loader: Any, iterator: Callable[[], object | None]) -> "LoaderPass":
        dataset = loader.dataset
        return cls(
            id_of_loader(loader),
            iterator,
            lambda: dataset,
            batched=loader.batch_sampler is not None,
            keeps_order=loader.collate_fn is default_collate,
            prefetched=loader.num_workers * (loader.prefetch_factor or 2),
            sampling=Sampling.of(loader),
        )

    @property
    def dataset(self) -> Any:
        return self._dataset()

    @property
    def is_open(self) -> bool:
        return not self.exhausted and self.iterator() is not None

    @property
    def is_training(self) -> bool:
        """Whether it is an epoch, which shows only at its first backward pass."""
        return self.epoch is not None

    def release_dataset(self) -> None:
        """Hold the dataset only while the script does. An empty object then gives its name."""
        stand_in = type(type(self.dataset).__name__, (), {})()
        try:
            reference: Callable[[], Any] = weakref.ref(self.dataset)
        except TypeError:  # a list
            reference = lambda: None  # noqa: E731
        self._dataset = lambda: stand_in if (dataset := reference()) is None else dataset


@dataclass
class Totals:
    """What all the threads of a process have done."""

    steps: int = 0
    batches: int = 0
    samples: int = 0
    optimizer_steps: int = 0
    validated: int = 0  # model calls that do not train, since training began

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, vars(self).values(), vars(other).values()))

    def counts(self) -> dict[str, int]:
        return {"steps": self.steps, "batches": self.batches, "samples": self.samples}


@dataclass(eq=False)
class Job:
    weights: TrainedWeights = field(default_factory=TrainedWeights)
    steps: int = 0
    training: LoaderPass | None = None  # its latest epoch
    origin: Stack = field(default_factory=list)  # where its first optimizer was built
    trial: int = 0  # its number in its loop, if that is a sweep
    has_trained: bool = False  # a model was called in training, even if no step followed
    is_rebuilt: bool = False  # that line has run again for the same weights, as at each epoch
    is_reported: bool = False  # as a trial that diverges
    is_lost: bool = False  # a trial whose values are no longer finite


class Timeline:
    """Counts epochs and steps.

    An epoch is a pass over a loader that trains. A training step is one batch of such a pass,
    counted over the whole job. Without a loader, a step is a backward pass. In validation, steps
    count from the start of the pass.

    A new job begins when an optimizer is built for weights that the current job does not train, or
    that the script has loaded or reset since.
    If an earlier job then trains again, the new one was only a part of it, such as a discriminator.
    """

    def __init__(self, totals: Totals, trials: TrialCounter) -> None:
        self.current: LoaderPass | None = None
        self.steps = 0  # backward passes, in all jobs
        self.updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._totals, self._trials = totals, trials
        self.job = Job()
        self._earlier_jobs: list[Job] = []
        self._learning: bool | None = None
        self._rank: int | None = None
        self._with_dataset: list[weakref.ref[LoaderPass]] = []  # the passes that hold theirs
        self._unended: list[LoaderPass] = []
        self._steps_at_batch = self._steps_at_optimizer = 0

    @property
    def has_begun(self) -> bool:
        """Whether the script has loaded a batch, called a model or run a backward pass."""
        return self.current is not None or self.steps > 0 or self._learning is not None

    @property
    def running_pass(self) -> LoaderPass | None:
        """The pass that served the latest batch, unless it has run out."""
        return None if self.current is None or self.current.exhausted else self.current

    @property
    def position(self) -> int:
        """The number of this step in its pass, or among the steps since the last pass.

        In training, it also starts again with each new optimizer.
        """
        if (running := self.running_pass) is None:
            return self.steps - max(self._steps_at_batch, self._steps_at_optimizer) + 1
        if running.is_training:
            return min(running.served, self.steps - self._steps_at_optimizer + 1)
        return running.served

    def phase_of(self, is_training: bool, grad_enabled: bool, awaits_backward: bool) -> Phase:
        """Return the phase of a module call that begins now."""
        if grad_enabled and is_training:
            return "train"
        if (running := self.running_pass) is None:
            return "evaluation"
        if running.is_training and running.trained_at < running.served:
            return "train" if grad_enabled else "teacher"
        # A script may split its batch. A pass shows that it trains only at its first backward pass.
        last, is_first = self.job.training, running.served == 1
        may_train = running.is_training or (
            is_first and last and last.loader_id == running.loader_id
        )
        is_in_step = (is_first and awaits_backward) or (
            may_train and self.job.weights.is_in_training_mode
        )
        return "teacher" if is_in_step and not grad_enabled else "evaluation"

    def follow(self, loader_pass: LoaderPass) -> None:
        """Let `take_ended_passes` give this pass once it has ended."""
        if loader_pass not in self._unended:
            self._unended.append(loader_pass)

    def take_ended_passes(self, even_open: bool) -> list[LoaderPass]:
        ended = [each for each in self._unended if even_open or not each.is_open]
        self._unended = [each for each in self._unended if each not in ended]
        ended = [each for each in ended if not each.has_ended]
        for each in ended:
            each.has_ended = True
        return ended

    @property
    def is_between_steps(self) -> bool:
        """Whether an optimizer has stepped since the latest batch was served."""
        return self.current is not None and self.current.stepped_at == self.current.served

    def release_datasets(self, even_unused: bool) -> None:
        """Release those of the ended passes. A pass that no model saw may have filled a cache."""
        references, self._with_dataset = self._with_dataset, []
        for reference in references:
            if loader_pass := reference():
                if loader_pass.is_open or not (loader_pass.is_used or even_unused):
                    self._with_dataset.append(reference)
                else:
                    loader_pass.release_dataset()

    def batch_served(self, loader_pass: LoaderPass, size: int) -> None:
        if loader_pass is not self.current:
            self.current, self._learning = loader_pass, None
        if not loader_pass.served:
            self._with_dataset.append(weakref.ref(loader_pass))
            self.follow(loader_pass)
        self._steps_at_batch = self.steps
        loader_pass.served += 1
        self._totals.batches += 1
        self._totals.samples += size

    def begins_job(self, optimizer: Optimizer, stack: Stack, has_failed: bool) -> bool:
        """Whether this new optimizer, which is built at `stack`, ends the current job."""
        job, weights = self.job, self.job.weights
        if not weights.has_stepped:  # a sweep comes back to the same line, and a GAN goes on
            return has_failed or job.is_lost or (stack == job.origin and job.has_trained)
        return not weights.overlaps(optimizer) or weights.are_rewritten(optimizer)

    def optimizer_built(self, optimizer: Optimizer, stack: Stack, begins_job: bool) -> None:
        self._steps_at_optimizer = self.steps
        if begins_job:
            jobs = [job for job in (*self._earlier_jobs, self.job) if job.weights.is_alive]
            self._earlier_jobs = [job for job in jobs if not job.weights.overlaps(optimizer)]
            self.job = Job()
        self.job.is_rebuilt |= self.job.weights.has_stepped and stack == self.job.origin
        self.note_origin(stack)

    def note_origin(self, stack: Stack) -> None:
        if stack and not self.job.origin:
            self.job.origin, self.job.trial = stack, self._trials.number(stack)

    def optimizer_stepped(
        self, optimizer: Optimizer, called: Callable[[], list[nn.Module]]
    ) -> None:
        """`called` gives the modules of this step."""
        self._totals.optimizer_steps += 1
        self.updates[optimizer] = self.updates.get(optimizer, 0) + 1
        if self.current:
            self.current.stepped_at = self.current.served
        self._resume_job_of(optimizer)
        if not self.job.weights.has(optimizer):
            self.job.weights.add(optimizer, called())
        self.job.weights.stamp(optimizer)

    def model_called(self, module: nn.Module, learning: bool) -> None:
        if learning:
            self._resume_job_of(module)
            self.job.has_trained = True
        self._learning = learning
        if self.current and self.current.is_open:
            self.current.is_used = True
        self._totals.validated += self.steps > 0 and not learning

    def backward_began(self) -> None:
        self._learning = True
        if running := self.running_pass:
            running.trained_at = running.served
            if not running.is_training:
                self._begin_epoch(running)

    def backward_ended(self) -> None:
        self.steps += 1
        self.job.steps += 1
        self._totals.steps += 1

    def step_info(
        self, loader_pass: LoaderPass | None = None, number: int | None = None
    ) -> StepInfo:
        """The phase, epoch, step and rank: now, or at batch `number` of a pass."""
        loader_pass = loader_pass or self.current
        rank, steps = self.rank(), self.job.steps
        # A prefetching loader is exhausted before the script trains on its last batch.
        is_training_batch = number is not None and loader_pass and loader_pass.epoch is not None
        if loader_pass is None or (loader_pass.exhausted and not is_training_batch):
            phase = None if self._learning is None else "train" if self._learning else "validation"
            return StepInfo(phase=phase, epoch=None, step=steps, rank=rank)
        if loader_pass.is_regrouped and self._learning:
            return StepInfo(phase="train", epoch=loader_pass.epoch, step=steps, rank=rank)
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
        elif self._rank is None:
            self._rank = launched_rank()
        return self._rank

    def _resume_job_of(self, trainee: Optimizer | nn.Module) -> None:
        for position, job in enumerate(self._earlier_jobs):
            if job.weights.has(trainee):
                part, self.job = self.job, job
                del self._earlier_jobs[position:]
                job.steps += part.steps
                if part.training and part.training is self.current and not self.current.exhausted:
                    self._begin_epoch(self.current)
                return

    def _begin_epoch(self, loader_pass: LoaderPass) -> None:
        loader_pass.epoch, loader_pass.first_step = self._next_epoch_and_step()
        self.job.training = loader_pass

    def _next_epoch_and_step(self) -> tuple[int, int]:
        last = self.job.training
        if last is None or last.epoch is None:
            return 0, 0
        return last.epoch + 1, last.first_step + last.served
