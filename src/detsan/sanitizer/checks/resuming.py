"""Runs that resume from a checkpoint, and leave a part of it behind."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from detsan.findings import Certainty, Finding
from detsan.findings.wording import listed
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward
from detsan.sanitizer.recording import user_names, variables
from detsan.sanitizer.recording.checkpoints import (
    Checkpoint,
    SavedOptimizer,
    SavedScheduler,
    SavedWeights,
    WeightProbe,
    last_key,
)
from detsan.sanitizer.recording.weights import is_plain
from detsan.sanitizer.runtime.patches import Function

_MAX_FILES = 4
_MAX_CANDIDATES = 64  # tensors that may be the averaged copy of one weight
_FIRST_CERTAIN = 2  # a fresh run may count from 0 or from 1
# What a scheduler changes as it goes. Its other numbers are settings.
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}


@dataclass
class _Resume:
    checkpoint: Checkpoint
    position: str | None  # such as "epoch 12"; None if the run may as well be fine-tuning
    certainty: Certainty = "proven"
    # The copies of the weights that the loop lacks, and whether names call each an average.
    lost_copies: dict[str, bool] = field(default_factory=dict)


class ResumeCheck(Check):
    """Compares a new optimizer, its scheduler and averaged weights with the file just read.

    Fine-tuning reads the same files. A resumed run differs from it in that its loop begins to
    count where the checkpoint ended.
    """

    def start(self) -> None:
        self._files: deque[Checkpoint] = deque(maxlen=_MAX_FILES)  # read since the last step
        self._resumes: deque[_Resume] = deque(maxlen=_MAX_FILES)
        self._earlier_loads = 0  # of optimizers, before the first of those files
        self._fresh: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # built, and not yet stepped
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        for kind in lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau:
            self.engine.patches.wrap(kind, "__init__", self._listing)

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._files:
            self._earlier_loads = self.engine.origins.optimizer_loads
        self._files.append(checkpoint)
        self.keep_sampling(1)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._fresh.add(optimizer)

    @sampled
    def before_backward(self, backward: Backward) -> None:
        while self._files:
            checkpoint = self._files.popleft()
            if self._fresh and (resume := _as_resume(checkpoint)):
                self._resumes.append(resume)
                self._look_for_copies(resume)

    @sampled
    def before_step(self, optimizer: Optimizer) -> None:
        resumes = list(self._resumes) if optimizer in self._fresh else []
        self._resumes.clear()
        self._fresh.discard(optimizer)
        for resume in resumes:
            finding, checkpoint = self._judge(resume, optimizer), resume.checkpoint
            if finding and resume.position:
                self.engine.report(finding, checkpoint.stack)
                return
            if finding:
                self.engine.reporter.cannot_see(
                    f"whether the run resumes from {checkpoint.name}, or only fine-tunes it"
                )

    def _listing(self, original: Function) -> Function:
        def build(scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            with self.engine.shield():
                self._schedulers.add(scheduler)

        return internals.hide_from_compiler(build, with_callees=False)

    def _look_for_copies(self, resume: _Resume) -> None:
        """Compare the file's averaged weights with the loop's, by value: any code may copy them."""
        tables = resume.checkpoint.tables
        for table in tables:
            if (probe := table.probe) is None:
                continue
            named = _averaged_tensors() if _is_average(table) else ()
            tensors = [t for t in named if is_plain(t) and t.shape == probe.shape]
            others = None
            may_be_average = _is_average(table) or not any(map(_is_average, tables))
            if may_be_average and not tensors and (others := _other_copies(table, tables)):
                tensors = _first_weights(probe.shape)
            if len(others or ()) < len(tensors) <= _MAX_CANDIDATES:
                then = partial(_compare_copies, resume, table.path, probe, others)
                self.read(list(map(WeightProbe.sample, tensors)), then)

    def _judge(self, resume: _Resume, optimizer: Optimizer) -> Finding | None:
        checkpoint, lost, notes = resume.checkpoint, {}, []
        saved = next((each for each in checkpoint.optimizers if _fits(each, optimizer)), None)
        if checkpoint.optimizers and saved is None:
            return None  # another stage of training, with other parameters or another algorithm
        rate = optimizer.param_groups[0].get("lr")
        has_same_rate = saved is not None and _are_equal(saved.settings.get("lr"), rate)
        loads = self.engine.origins.optimizer_loads - self._earlier_loads
        is_restored = bool(optimizer.state) or loads >= len(checkpoint.optimizers)
        if saved and saved.has_state and not is_restored:
            lost["optimizer"] = saved.path
        if scheduler := self._lost_scheduler(checkpoint, optimizer, has_same_rate):
            lost["scheduler"] = scheduler.path
        is_harmful = bool(lost) or any(resume.lost_copies.values())
        is_harmful &= not (saved and _has_new_base_rate(saved, optimizer))
        if copies := resume.lost_copies:
            lost["ema"] = max(copies, key=copies.__getitem__)
        if not lost:
            return None
        if saved and not has_same_rate and isinstance(rate, float) and saved.settings.get("lr"):
            notes.append(
                f"The learning rate was {saved.settings['lr']:.3g}, and is now {rate:.3g}."
            )
        weights = "averaged weights" if any(copies.values()) else "second copy of the weights"
        parts = listed([weights if part == "ema" else f"{part} state" for part in lost])
        calls = (f"{part}.load_state_dict(checkpoint{path})" for part, path in lost.items())
        return Finding(
            "resume-incomplete",
            f"the run resumes from {checkpoint.name} at {resume.position}, without its {parts}",
            "warning" if is_harmful else "note",
            resume.certainty,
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


def _as_resume(checkpoint: Checkpoint) -> _Resume | None:
    """Find where the loop resumes from this file. Return None if it clearly does not."""
    tables = checkpoint.tables
    has_copies = any(_is_average(table) or _other_copies(table, tables) for table in tables)
    if not (checkpoint.optimizers or checkpoint.schedulers or has_copies):
        return None
    scheduled = {int(each.numbers.get("last_epoch", 0)) for each in checkpoint.schedulers}
    by_unit: defaultdict[str | None, set[int]] = defaultdict(set)
    for path, number in checkpoint.integers.items():
        by_unit[user_names.unit_of(last_key(path))].add(number)
    disagreeing = None  # the unit whose named counter is not where the checkpoint ended
    for unit in "epoch", "step":
        if live := _named_counters(unit):
            # A loop over epochs from 0 is a new run. A step of 0 may be the number of the batch.
            now = min(live) if unit == "epoch" else max(live)
            if _continues(now, by_unit[unit] or scheduled):
                return _Resume(checkpoint, f"{unit} {now}")
            if by_unit[unit]:
                disagreeing = unit
                break
    saved = {*checkpoint.integers.values(), *scheduled}
    for name, now in variables.loop_counters(since=checkpoint.stack):
        if _continues(now, saved):
            position = f"{user_names.current_unit_of(name) or name + ' ='} {now}"
            return _Resume(checkpoint, None if disagreeing == "epoch" else position, "likely")
    # The loop may count in a way that we cannot follow, as with `now = first + offset`.
    saved = by_unit["epoch"] | by_unit["step"] or saved
    integers = (n for scope in variables.scopes() for n in scope.values() if type(n) is int)
    is_unclear = not disagreeing and any(_continues(number, saved) for number in integers)
    return _Resume(checkpoint, None) if is_unclear else None


def _continues(now: int, saved: set[int]) -> bool:
    return now >= _FIRST_CERTAIN and not saved.isdisjoint({now, now - 1})


def _named_counters(unit: str) -> list[int]:
    """The values of the innermost variables whose names say that they count this unit."""
    for scope in variables.scopes():
        found = {
            name: value
            for name, value in scope.items()
            if type(value) is int and user_names.current_unit_of(name.rpartition(".")[2]) == unit
        }
        if values := [v for name, v in found.items() if "." not in name] or list(found.values()):
            return values
    return []


def _is_average(table: SavedWeights) -> bool:
    return any(map(user_names.suggests_average, table.path.split('"')[1::2]))


def _other_copies(table: SavedWeights, tables: list[SavedWeights]) -> list[WeightProbe]:
    """The probes of the file's other state dicts of the same network."""
    shapes = list(table.shapes.values())
    copies = (each for each in tables if each is not table and list(each.shapes.values()) == shapes)
    return [each.probe for each in copies if each.probe]


def _averaged_tensors() -> Iterator[Tensor]:
    """The tensors in the variables whose names say that they hold averaged weights."""
    seen: set[int] = set()
    for scope in variables.scopes():
        for name, value in scope.items():
            if user_names.suggests_average(name):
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


def _first_weights(shape: tuple[int, ...]) -> list[Tensor]:
    """The first matrix or kernel of each of the script's networks that begins with this shape."""
    values = (value for scope in variables.scopes() for value in scope.values())
    models = [value for value in values if issubclass(type(value), nn.Module)]
    kernels = ((w for w in model.parameters() if is_plain(w) and w.dim() > 1) for model in models)
    firsts = (next(each, None) for each in kernels)
    return list({id(w): w for w in firsts if w is not None and w.shape == shape}.values())


def _compare_copies(
    resume: _Resume,
    path: str,
    probe: WeightProbe,
    others: list[WeightProbe] | None,
    samples: list[Any],
) -> None:
    """Note a copy that no sample has. If given, one of the file's `others` must be among them."""
    # Averaged and plain weights may be close, so a restored copy must be exact.
    live = [sample.tolist() for sample in samples]
    if probe.values not in live and (others is None or any(each.values in live for each in others)):
        resume.lost_copies[path] = others is None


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
