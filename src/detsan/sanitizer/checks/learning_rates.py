"""Learning rates that fall to nothing early in the run, or never leave their warm-up."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from detsan.findings import Finding
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Failure
from detsan.sanitizer.recording import stacks

_RULE = "learning-rate-stalled"
# Shares of the peak. Each is a little over its power of ten, which products of 0.1 just miss.
_LOW, _TINY, _GONE = 1.01e-2, 1.01e-3, 1.01e-4
_DEEP_IN_WARMUP = 0.1  # of the base rate
_NEGLIGIBLE = 1e-5
_MIN_STEPS = 8
_LONG_EPOCH = 2048  # steps after which we do not wait for the epoch's end

_PER_EPOCH = (
    "If the schedule counts epochs, call scheduler.step() once per epoch (in Lightning, set "
    '"interval": "epoch"). If it counts steps, multiply its lengths by the steps per epoch.'
)
_NEVER_RISES = (
    "Call scheduler.step() after each optimizer.step(), and check the base learning rate."
)
_SHORT_RUN = "Shorten the warm-up, or train for longer."


@dataclass(slots=True)
class _History:
    """The largest learning rate of one optimizer."""

    first_epoch: int | None
    seen_at: int  # the optimizer's step at which the rate was last read
    steps: int = 0
    rate: float = 0.0
    peak: float = 0.0
    lead: int = 0  # the group that had the largest rate when we last compared them
    floor: float = math.inf  # a rate that falls, but not to this, needs no closer look
    base: float = 0.0  # the learning rate that its scheduler starts from
    is_rising: bool = False
    has_risen: bool = False
    low_since: int = 0  # a step, or 0 if the rate is not low
    fell_in_first_epoch: bool = False
    tiny_since: int = 0
    is_reported: bool = False
    is_steady: bool = False
    stack: stacks.Stack = field(default_factory=stacks.capture)

    def add(self, rate: float) -> None:
        if self.is_rising and rate < self.rate / 2:  # a search for the best rate has ended
            self.steps, self.peak = 1, 0.0
        self.is_rising = self.steps > 1 and rate > self.rate
        self.has_risen |= self.is_rising
        self.rate, self.peak = rate, max(self.peak, rate)
        self.low_since = (self.low_since or self.steps) if rate < _LOW * self.peak else 0
        self.tiny_since = (self.tiny_since or self.steps) if rate < _TINY * self.peak else 0
        self.floor = math.inf if self.is_stuck else max(_LOW * self.peak, rate / 2)

    def has_stayed(self, since: int, times: int) -> bool:
        """Whether the steps since then are `times` as many as those before."""
        return since > 0 and self.steps - since + 1 >= max(times * (since - 1), _MIN_STEPS)

    @property
    def is_stuck(self) -> bool:
        """Whether it is 0, or still at the start of a warm-up."""
        return not self.has_risen and self.peak <= min(_TINY * self.base, _NEGLIGIBLE)


class LearningRateCheck(Check):
    """Reads the learning rate in sampled steps, and at every step while it rises or is low.

    Sampled steps alone could all fall on the low points of a cyclic schedule.
    """

    def init_state(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = (
            weakref.WeakKeyDictionary()
        )
        self._latest: _History | None = None

    @sampled
    def before_step(self, optimizer: Optimizer) -> None:
        self.resume_hooks(self.after_step)

    def after_step(self, optimizer: Optimizer) -> None:
        state, groups = self.engine.state, optimizer.param_groups
        history, step = self._histories.get(optimizer), state.timeline.updates.get(optimizer, 0)
        if history is None:
            history = self._latest = self._histories[optimizer] = _History(self._epoch(), step)
        history.steps, history.seen_at = history.steps + max(step - history.seen_at, 1), step
        rate = groups[history.lead].get("lr") if history.lead < len(groups) else None
        if isinstance(rate, float) and history.floor < rate <= history.rate:
            history.rate, history.is_rising, history.is_steady = rate, False, True
        elif not history.is_reported:
            history.is_steady = False
            self._examine(history, groups)
        if all(each.is_steady or each.is_reported for each in self._histories.values()):
            self.pause_hooks(self.after_step)

    def on_failure(self, failure: Failure) -> None:
        self._latest = None

    def finish(self) -> None:
        history, self._latest = self._latest, None
        if not self.engine.has_run_to_end:
            return
        if history is None or history.is_reported or history.steps < _MIN_STEPS:
            return
        if any(finding.rule == _RULE for finding in self.engine.reporter.report.findings):
            return  # the cause is known
        if history.rate == history.peak < _DEEP_IN_WARMUP * history.base and (
            history.has_risen or history.is_stuck
        ):
            message = (
                f"the run ended in its warm-up, at a learning rate of {history.rate:.3g} "
                f"out of {history.base:.3g}"
            )
            remedy = _SHORT_RUN if history.has_risen else _NEVER_RISES
            self.engine.report(Finding(_RULE, message, "note", help=remedy), history.stack)

    def _examine(self, history: _History, groups: list[dict[str, Any]]) -> None:
        rates = [group.get("lr") for group in groups]
        numbers = [float(rate) for rate in rates if isinstance(rate, int | float)]
        if not numbers or len(numbers) < len(rates):  # tensors, which we would have to wait for
            history.is_reported = True
            return
        history.lead = numbers.index(max(numbers))
        base = groups[history.lead].get("initial_lr")
        history.base = base if isinstance(base, float) else 0.0
        history.add(max(numbers))
        epoch = self._epoch()
        epochs = 0 if epoch is None else epoch - (history.first_epoch or 0)
        if history.low_since == history.steps:
            history.fell_in_first_epoch = epoch is not None and epochs == 0
        if finding := self._judge(history, epochs):
            history.is_reported = True
            self.report(finding)

    def _judge(self, history: _History, epochs: int) -> Finding | None:
        rate, peak = history.rate, history.peak
        if history.is_stuck:
            is_alone = all(each.is_stuck for each in self._histories.values())
            if is_alone and (epochs >= 2 or history.steps >= _LONG_EPOCH):
                message = f"the learning rate has been {rate:.3g} for all {history.steps:,} steps"
                return Finding(_RULE, message, help=_NEVER_RISES)
            return None
        is_gone = rate < _GONE * peak and history.has_stayed(history.tiny_since, 1)
        fell_early = history.fell_in_first_epoch and history.has_stayed(history.low_since, 3)
        if not (is_gone or (fell_early and epochs > 0)):
            return None
        message = (
            f"the learning rate fell from {peak:.3g} to a hundredth of that or less within "
            f"{history.low_since:,} steps, and is {rate:.3g} after {history.steps:,}"
        )
        return Finding(_RULE, message, help=_PER_EPOCH)

    def _epoch(self) -> int | None:
        current = self.engine.state.timeline.current
        return current.epoch if current else None
