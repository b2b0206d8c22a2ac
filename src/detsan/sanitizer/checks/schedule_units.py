"""Schedulers whose lengths count optimizer steps, and that are stepped once per epoch."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from detsan.findings import Finding, counted
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Failure
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.timeline import LoaderPass, StepInfo
from detsan.sanitizer.recording.variables import attributes
from detsan.sanitizer.runtime.patches import Function

_MIN_STEPS = 4  # per epoch
_LONG_EPOCH = 32  # steps, of which a length is hardly a multiple by chance
_MAX_EPOCHS = 1000  # that a schedule may well be meant to last
_MAX_WARMUP = 100  # epochs, likewise
_LONG_WARMUP = 25  # epochs, which is too long for a run of a quarter of that
_MAX_SCHEDULES = 16
_PROGRESS = ("last_epoch", "_step_count", "T_cur")  # a scheduler's numbers that are no settings
_HELP = (
    'Call scheduler.step() after each optimizer.step() (in Lightning, set "interval": "step"), or '
    "give the scheduler its lengths in epochs."
)


@dataclass(frozen=True)
class _Start:
    """The first optimizer step of an epoch."""

    epoch: int
    updates: int
    position: int  # the number of times that the scheduler has been stepped
    rate: float


@dataclass
class _Schedule:
    scheduler: weakref.ref[Any]
    name: str
    stack: stacks.Stack  # where it is stepped, or until that is seen, where it was built
    starts: list[_Start] = field(default_factory=list)  # of the latest epochs, a step apart
    lengths: set[int] = field(default_factory=set)
    base: float = 0.0
    step_info: StepInfo | None = None
    batches: int = 0  # of the latest whole epoch

    @property
    def epoch_lengths(self) -> set[int]:
        """The numbers of steps per epoch that the script may have reckoned with."""
        updates = self.starts[-1].updates - self.starts[-2].updates
        # A GradScaler skips steps, and a last batch may be left out of the count.
        accumulated = max(round(self.batches / max(updates, 1)), 1)
        counts = {updates, self.batches // accumulated, math.ceil(self.batches / accumulated)}
        counts |= {self.batches - 1} if self.batches >= _LONG_EPOCH else set()
        return {count for count in counts | {self.batches} if count >= _MIN_STEPS}

    @property
    def warmup_epochs(self) -> float:
        """How long a warm-up takes at its present, steady pace. 0 if there is none."""
        rises = [later.rate - earlier.rate for earlier, later in pairwise(self.starts)]
        if len(rises) < 2 or min(rises) <= 0 or not math.isclose(*rises, rel_tol=0.01):
            return 0
        return self.starts[-1].position + (self.base - self.starts[-1].rate) / rises[-1]

    def fault(self, has_ended: bool) -> str | None:
        """What shows that it counts steps."""
        if len(self.starts) < 2 or not (per_epoch := self.epoch_lengths):
            return None
        epochs, warmup = self.starts[-1].position + 1, self.warmup_epochs
        if has_ended:
            is_too_slow = max(_LONG_WARMUP, 4 * epochs) <= warmup <= epochs * max(per_epoch)
            totals = set() if epochs in self.lengths else {epochs * each for each in per_epoch}
            length = max(self.lengths & totals, default=0)
            reason = f"its length of {length:,} is the number of steps in the whole run"
        else:
            is_too_slow = warmup >= _MAX_WARMUP
            length = max((each for each in self.lengths if _is_whole(each, per_epoch)), default=0)
            reason = f"its length of {length:,} is the number of steps in whole epochs"
        if length:
            return reason
        return f"its warm-up would take {counted(round(warmup), 'epoch')}" if is_too_slow else None


class ScheduleCheck(Check):
    """Reads each scheduler's position at the start of each epoch. It calls none of its code."""

    runs_under_trainer = False

    def init_state(self) -> None:
        self._schedules: list[_Schedule] = []

    def start(self) -> None:
        self._wrapped: set[type] = set()
        self.engine.patches.wrap(LRScheduler, "__init__", self._noting_scheduler)

    @sampled
    def before_step(self, optimizer: Optimizer) -> None:
        timeline = self.engine.state.timeline
        if timeline.current is None or (epoch := timeline.current.epoch) is None:
            return
        for schedule in self._schedules:
            scheduler = schedule.scheduler()
            is_new_epoch = not schedule.starts or schedule.starts[-1].epoch != epoch
            if is_new_epoch and attributes(scheduler).get("optimizer") is optimizer:
                self._note_start(schedule, scheduler, optimizer, epoch)
                self._judge(schedule, has_ended=False)

    def on_pass_end(self, loader_pass: LoaderPass) -> None:
        for schedule in self._schedules:
            if schedule.starts and schedule.starts[-1].epoch == loader_pass.epoch:
                schedule.batches = loader_pass.served

    def on_failure(self, failure: Failure) -> None:
        self._schedules = []

    def on_interrupt(self) -> None:
        self._schedules = []

    def finish(self) -> None:
        if self.engine.has_run_to_end:
            for schedule in self._schedules:
                self._judge(schedule, has_ended=True)

    def _noting_scheduler(self, original: Function) -> Function:
        def build(scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            with self.engine.shield():
                added = _Schedule(
                    weakref.ref(scheduler), type(scheduler).__name__, stacks.capture()
                )
                self._schedules = [*self._schedules, added][-_MAX_SCHEDULES:]

        return build

    def _noting_step(self, original: Function) -> Function:
        def step(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not internals.is_compiling():
                for schedule in self._schedules:
                    if len(schedule.starts) > 1 and schedule.scheduler() is scheduler:
                        schedule.stack = stacks.capture()
            return original(scheduler, *args, **kwargs)

        return internals.hide_from_compiler(step)

    def _note_start(
        self, schedule: _Schedule, scheduler: Any, optimizer: Optimizer, epoch: int
    ) -> None:
        group, position = optimizer.param_groups[0], attributes(scheduler).get("last_epoch")
        rate, base = group.get("lr"), group.get("max_lr", group.get("initial_lr"))
        if not (type(position) is int and isinstance(rate, float) and isinstance(base, float)):
            return
        start = _Start(epoch, self.engine.state.timeline.updates.get(optimizer, 0), position, rate)
        last = schedule.starts[-1] if schedule.starts else None
        if last is None or (last.epoch + 1, last.position + 1) != (epoch, position):
            schedule.starts = [start]
            return
        schedule.starts = [*schedule.starts[-2:], start]
        schedule.step_info = self.engine.state.timeline.step_info()
        schedule.lengths, schedule.base = set(_lengths_of(scheduler)), base
        if (kind := type(scheduler)) not in self._wrapped:
            self._wrapped.add(kind)
            self.engine.patches.wrap(kind, "step", self._noting_step)

    def _judge(self, schedule: _Schedule, has_ended: bool) -> None:
        if self._schedules and (reason := schedule.fault(has_ended)):
            self._schedules = []
            finding = Finding(
                "learning-rate-stalled",
                f"{schedule.name} is stepped once per epoch, but {reason}",
                certainty="likely",
                why="The run ends at the start of its schedule, at the wrong learning rate.",
                help=_HELP,
            )
            self.engine.submit(
                PendingFinding(finding, schedule.stack, step_info=schedule.step_info)
            )


def _is_whole(length: int, per_epoch: set[int]) -> bool:
    """Whether it is too long to count epochs, and is the number of steps in some epochs."""
    long = (steps for steps in per_epoch if _LONG_EPOCH <= steps < length)
    return length > _MAX_EPOCHS and any(length % steps == 0 for steps in long)


def _lengths_of(scheduler: Any) -> Iterator[int]:
    """The whole numbers among a scheduler's settings, and among those of its functions."""
    fields = {name: value for name, value in attributes(scheduler).items() if name not in _PROGRESS}
    # A run may end at its first decay by chance, so these count only if they are huge.
    decays = [fields.pop("step_size", None)]
    decays += milestones if type(milestones := fields.get("milestones")) is Counter else ()
    yield from (each for each in decays if type(each) is int and each > _MAX_EPOCHS)
    settings = list(fields.values())
    items = [each for value in settings if type(value) in (list, tuple) for each in value]
    for value in (*settings, *items):
        numbers = (each for each in (value, *_constants_of(value)) if type(each) in (int, float))
        yield from (int(each) for each in numbers if math.isfinite(each) and each == int(each))


def _constants_of(function: Any) -> Iterator[Any]:
    """What a function was given or has captured, and the globals that it names."""
    if type(function) is partial:
        yield from (*function.args, *function.keywords.values())
    elif type(function) is FunctionType:
        code = function.__code__
        yield from (*code.co_consts, *(function.__defaults__ or ()))
        yield from (function.__globals__.get(name) for name in code.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents
