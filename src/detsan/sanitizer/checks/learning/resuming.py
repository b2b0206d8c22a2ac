"""Runs that go on from a checkpoint, and leave a part of it behind.

Fine-tuning reads the same files. What tells a resumed run from it is the loop's own epoch or step
counter, which stands where the checkpoint ended.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.checks.learning import checkpoints, variables
from detsan.sanitizer.checks.learning.checkpoints import (
    Checkpoint,
    Probe,
    SavedOptimizer,
    SavedScheduler,
)
from detsan.sanitizer.checks.learning.weights import is_plain, listed
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward
from detsan.sanitizer.runtime.patches import Function

_MAX_FILES = 4
_MAX_CANDIDATES = 64  # tensors that may be the averaged copy of one weight
_FIRST_CERTAIN = 2  # a fresh run may count from 0 or from 1
# What a scheduler changes as it goes. Its other numbers are settings.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}


@dataclass
class _Resume:
    checkpoint: Checkpoint
    position: str  # such as "epoch 12"
    lost_averages: list[str] = field(default_factory=list)  # their paths in the file


class ResumeCheck(Check):
    def start(self) -> None:
        self._files: deque[Checkpoint] = deque(maxlen=_MAX_FILES)  # read since the last step
        self._resumes: list[_Resume] = []
        self._restored = 0  # optimizers, since the first of those files
        self._fresh: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # built, and not yet stepped
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        patches = self.engine.patches
        checkpoints.watch_files(self.engine, self._file_read)
        patches.wrap(Optimizer, "load_state_dict", self._counting)
        for kind in lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau:
            patches.wrap(kind, "__init__", self._listing)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._fresh.add(optimizer)

    def before_backward(self, backward: Backward) -> None:
        while self._files:
            checkpoint = self._files.popleft()
            if self._fresh and (position := _shared_position(checkpoint)):
                resume = _Resume(checkpoint, position)
                self._resumes = [*self._resumes[-_MAX_FILES:], resume]
                self._look_for_averages(resume)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._resumes:
            if self._fresh:
                self._fresh.discard(optimizer)
            return
        resumes, self._resumes = self._resumes, []
        if optimizer in self._fresh:
            self._fresh.discard(optimizer)
            for resume in resumes:
                if finding := self._judge(resume, optimizer):
                    self.engine.report(finding, resume.checkpoint.stack)
                    return

    def _file_read(self, checkpoint: Checkpoint) -> None:
        if not self._files:
            self._restored = 0
        self._files.append(checkpoint)

    def _counting(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._restored += 1
            return result

        return internals.hide_from_compiler(load_state_dict, with_callees=False)

    def _listing(self, original: Function) -> Function:
        def build(scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            with self.engine.shield():
                self._schedulers.add(scheduler)

        return internals.hide_from_compiler(build, with_callees=False)

    def _look_for_averages(self, resume: _Resume) -> None:
        """Compare the file's averaged weights with the loop's, by value: any code may copy them."""
        for table in resume.checkpoint.tables:
            if table.is_averaged and (probe := table.probe):
                tensors = [t for t in _averaged_tensors() if is_plain(t) and t.shape == probe.shape]
                if 0 < len(tensors) <= _MAX_CANDIDATES:
                    then = partial(_compare_averages, resume, table.path, probe)
                    self.read(list(map(Probe.sample, tensors)), then)

    def _judge(self, resume: _Resume, optimizer: Optimizer) -> Finding | None:
        checkpoint, lost, notes = resume.checkpoint, {}, []
        saved = next((each for each in checkpoint.optimizers if _fits(each, optimizer)), None)
        if checkpoint.optimizers and saved is None:
            return None  # another stage of training, with other parameters or another algorithm
        rate = optimizer.param_groups[0].get("lr")
        has_same_rate = saved is not None and _are_equal(saved.settings.get("lr"), rate)
        is_restored = bool(optimizer.state) or self._restored >= len(checkpoint.optimizers)
        if saved and saved.has_state and not is_restored:
            lost["optimizer"] = saved.path
        if scheduler := self._lost_scheduler(checkpoint, optimizer, has_same_rate):
            lost["scheduler"] = scheduler.path
        if resume.lost_averages:
            lost["ema"] = resume.lost_averages[0]
        if not lost:
            return None
        if saved and not has_same_rate and isinstance(rate, float) and saved.settings.get("lr"):
            notes.append(
                f"The learning rate was {saved.settings['lr']:.3g}, and is now {rate:.3g}."
            )
        parts = listed([{"ema": "averaged weights"}.get(part, f"{part} state") for part in lost])
        calls = (f"{part}.load_state_dict(checkpoint{path})" for part, path in lost.items())
        return Finding(
            "resume-incomplete",
            f"the run goes on from {checkpoint.name} at {resume.position}, without its {parts}",
            "note" if saved and _has_new_base_rate(saved, optimizer) else "warning",
            help=f"Before the first step, call {listed(list(calls))}.",
            notes=tuple(notes),
        )

    def _lost_scheduler(
        self, checkpoint: Checkpoint, optimizer: Optimizer, has_same_rate: bool
    ) -> SavedScheduler | None:
        live = [each for each in self._schedulers if getattr(each, "optimizer", None) is optimizer]
        if not live or any(getattr(each, "last_epoch", 1) > 0 for each in live):
            return None
        # These two are often told the position: by an argument of `step`, or in their function.
        if isinstance(live[0], lr_scheduler.CosineAnnealingWarmRestarts):
            return None
        if has_same_rate and isinstance(live[0], lr_scheduler.LambdaLR):
            return None
        for saved in checkpoint.schedulers:
            settings = {
                k: v for k, v in saved.numbers.items() if k not in _PROGRESS and k[0] != "_"
            }
            is_same = any(all(vars(s).get(k) == v for k, v in settings.items()) for s in live)
            if is_same and saved.numbers.get("last_epoch", 0) > 0:
                return saved
        return None


def _shared_position(checkpoint: Checkpoint) -> str | None:
    """The epoch or the step at which the checkpoint ended, if the loop is there now."""
    has_averages = any(table.is_averaged for table in checkpoint.tables)
    if not (checkpoint.optimizers or checkpoint.schedulers or has_averages):
        return None
    scheduled = {int(each.numbers.get("last_epoch", 0)) for each in checkpoint.schedulers}
    for unit in "epoch", "step":
        saved, live = checkpoint.counters.get(unit, scheduled), _counters(unit)
        if not (saved and live):
            continue
        # A loop over epochs from 0 is a new run. A step of 0 may be just the number of the batch.
        now = min(live) if unit == "epoch" else max(live)
        if now >= _FIRST_CERTAIN and not saved.isdisjoint({now, now - 1}):
            return f"{unit} {now}"
        if unit in checkpoint.counters:
            return None
    return None


def _counters(unit: str) -> list[int]:
    """The values of the innermost variables that count this unit."""
    for scope in variables.scopes():
        found = {
            name: value
            for name, value in scope.items()
            if type(value) is int
            and checkpoints.unit_of(name.rpartition(".")[2]) == unit
            and "last_" not in name  # a scheduler's own count, or where the run will end
        }
        if values := [v for name, v in found.items() if "." not in name] or list(found.values()):
            return values
    return []


def _averaged_tensors() -> Iterator[Tensor]:
    seen: set[int] = set()
    for scope in variables.scopes():
        for name, value in scope.items():
            if checkpoints.AVERAGED.search(name):
                yield from _tensors_in(value, seen, 0)


def _tensors_in(value: Any, seen: set[int], depth: int) -> Iterator[Tensor]:
    if id(value) in seen or depth > 2:
        return
    seen.add(id(value))
    if issubclass(type(value), Tensor):
        yield value
    elif issubclass(type(value), nn.Module):
        yield from (*value.parameters(), *value.buffers())
    else:
        items = dict.values(value) if issubclass(type(value), dict) else None
        items = value if type(value) in (list, tuple) else items
        for item in list(variables.attributes(value).values() if items is None else items):
            yield from _tensors_in(item, seen, depth + 1)


def _compare_averages(resume: _Resume, path: str, probe: Probe, samples: list[Any]) -> None:
    # Averaged and plain weights may be close, so a restored copy must be exact.
    if not any(sample.tolist() == probe.values for sample in samples):
        resume.lost_averages.append(path)


def _fits(saved: SavedOptimizer, optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    has_same_algorithm = all(
        (k in saved.settings) == (k in groups[0]) for k in ("betas", "nesterov")
    )
    return has_same_algorithm and saved.group_sizes == [len(group["params"]) for group in groups]


def _has_new_base_rate(saved: SavedOptimizer, optimizer: Optimizer) -> bool:
    """Whether the script has chosen another learning rate, and so may want a fresh start."""
    group, base = optimizer.param_groups[0], saved.settings.get("initial_lr")
    return base is not None and not _are_equal(base, group.get("initial_lr", group.get("lr")))


def _are_equal(one: Any, other: Any) -> bool:
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return are_numbers and math.isclose(one, other, rel_tol=1e-6)
