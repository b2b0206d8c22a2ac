"""Loads that leave weights untouched.

A load is judged when its model is first called, since later loads and copies may complete it. A
part that stays random is reported only when the run ends, since training may still follow.
"""

import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals
from detsan.sanitizer.checks.learning import checkpoints, pretrained
from detsan.sanitizer.checks.learning.checkpoints import Checkpoint, Probe, Shapes, Table
from detsan.sanitizer.checks.learning.load_record import Load
from detsan.sanitizer.checks.learning.weights import (
    Origins,
    Weight,
    is_plain,
    total_size,
    weights_of,
)
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Failure, Forward
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.import_hooks import when_imported
from detsan.sanitizer.runtime.patches import Function

_MAX_OPEN = 16
_LOADS_WATCHED = 8  # of each module: a mean teacher is loaded at every step
_CALLS_WATCHED = 16  # to see whether a random part is used

_Stamp = tuple[int, int, int]


class LoadCheck(Check):
    def start(self) -> None:
        self._waiting: deque[Load] = deque(maxlen=_MAX_OPEN)  # for their model's first call
        self._partial: deque[Load] = deque(maxlen=_MAX_OPEN)  # they left a part random
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # since the latest load
        self._counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        # The round in which each weight was last loaded, by its owner and its name.
        self._rounds: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._round = self._file_round = self._calls_left = 0
        self._passes = 0  # backward, since the latest optimizer was built
        self._tables: list[Table] = []  # of the latest file
        self._watched: set[int] = set()
        self._of_parent: list[Load] = []
        checkpoints.watch_files(self.engine, self._file_read)
        self._pretrained = pretrained.PretrainedLoads(self.engine, self._loaded_pretrained)
        self.engine.patches.wrap(nn.Module, "load_state_dict", self._watching)
        self.engine.patches.callback(when_imported("mmengine.runner.checkpoint", self._watch_mm))

    def on_forward(self, forward: Forward) -> None:
        if not (self._waiting or self._partial):
            return
        module = forward.module
        if module not in self._called:
            self._called.add(module)
            self._round += 1
            for load in [load for load in self._waiting if _are_related(load.module(), module)]:
                self._judge(load)
        if self._calls_left and not (forward.call.grad_enabled and forward.call.is_training):
            self._calls_left -= 1
            self._watch_random_parts(module)

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._watched:
            self._note_use(module)

    def on_output(self, forward: Forward, output: Any) -> None:
        if self._watched:
            self.engine.inner_modules -= self._watched
            self._watched.clear()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._passes = 0

    def after_backward(self, backward: Backward) -> None:
        if self._partial or self._tables:
            self._partial.clear()
            self._tables = []
        self._passes += 1
        if self._passes & (self._passes - 1) == 0:  # at each doubling
            state = self.engine.state
            trained = state.scratch(Origins).trained
            for module in state.calls.learning_modules():
                if module not in trained:
                    trained.update(module.modules())

    def on_failure(self, failure: Failure) -> None:
        self._forget()  # training may have been about to begin

    def on_fork(self) -> None:
        self._of_parent += [*self._waiting, *self._partial]  # freeing CUDA tensors here may abort
        self._forget()

    def finish(self) -> None:
        if self.engine.stopper.cause:
            return
        for load in list(self._waiting):
            self._judge(load)
        self.engine.flush()
        for load in self._partial:
            if not load.ran.isdisjoint(load.random):
                self.engine.report(load.random_part(), load.stack)
        self._forget()

    # Recording loads

    def _file_read(self, checkpoint: Checkpoint) -> None:
        self._tables, self._round = checkpoint.tables, self._round + 1
        self._file_round = self._round

    def _watch_mm(self, module: ModuleType) -> None:
        """MMEngine has its own function, which does not call torch's."""
        if hasattr(module, "load_state_dict"):
            self.engine.patches.wrap(module, "load_state_dict", self._watching)

    def _watching(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            record = None if internals.is_compiling() else self._before_load(args, kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:  # a load that raises has still copied what fits, and the script may go on
                if record:
                    with self.engine.shield():
                        record(getattr(result, "missing_keys", None))
            return result

        return internals.hide_from_compiler(load_state_dict, with_callees=False)

    @internals.hide_from_compiler
    def _before_load(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        module = args[0] if args else None
        given = args[1] if len(args) > 1 else kwargs.get("state_dict")
        if not (isinstance(module, nn.Module) and isinstance(given, dict)):
            return None
        if self._pretrained.is_running:  # it is judged as a whole
            return None
        with self.engine.shield():
            self._counts[module] = self._counts.get(module, 0) + 1
            if self.engine.is_watching and self._counts[module] <= _LOADS_WATCHED:
                entries = dict(dict.items(given))
                stamps = {weight: _stamp(tensor) for weight, tensor in weights_of(module)}
                return partial(self._loaded, module, entries, stamps)
        return None

    @internals.hide_from_compiler
    def _loaded(
        self,
        module: nn.Module,
        entries: dict[Any, Any],
        stamps: dict[Weight, _Stamp],
        missing: list[str] | None,
    ) -> None:
        if not entries and not any(map(self._awaits_values, stamps)):
            return  # as when a trainer averages its norm statistics over a single rank
        own = self._own_tensors(entries, stamps)
        skipped = None if missing is None else set(missing)
        untouched = {
            weight: tensor
            for weight, stamp in stamps.items()
            if (tensor := weight.tensor) is not None
            and (weight.key in own or _was_skipped(weight, tensor, stamp, skipped))
        }
        known = {weight.key for weight in stamps}  # the others were on the meta device
        weights = [*stamps, *(w for w, _ in weights_of(module) if w.key not in known)]
        self._mark_loaded(weight for weight in weights if weight not in untouched)
        if untouched:
            given = {
                k: shape for k, shape in checkpoints.shapes_in(entries).items() if k not in own
            }
            nested = [] if given or own else checkpoints.summarize(entries).tables
            self._open(module, weights, untouched, given, nested or self._tables, bool(nested))

    def _awaits_values(self, weight: Weight) -> bool:
        """Whether a file has been read and not loaded into it, or it is still random."""
        if self._tables:
            return self._round_of(weight) < self._file_round
        trained = self.engine.state.scratch(Origins).trained
        return self._round_of(weight) < 0 and weight.owner() not in trained

    def _loaded_pretrained(self, module: nn.Module, given: Shapes) -> None:
        self._round += 1
        weights = dict(weights_of(module))
        untouched = {w: tensor for w, tensor in weights.items() if given.get(w.key) != w.shape}
        self._mark_loaded(weight for weight in weights if weight not in untouched)
        # Many checkpoints lack a small part whose output nobody uses, such as BERT's pooler.
        is_reshaped = any(weight.key in given for weight in untouched)
        if is_reshaped or 2 * total_size(untouched) > total_size(weights):
            self._open(module, list(weights), untouched, given, [], is_nested=False)

    def _mark_loaded(self, weights: Iterable[Weight]) -> None:
        origins = self.engine.state.scratch(Origins)
        for weight in weights:
            if (owner := weight.owner()) is not None:
                self._rounds.setdefault(owner, {})[weight.name] = self._round
                origins.loaded.add(owner)
        for load in self._partial:
            if not load.ran:
                load.random = [weight for weight in load.random if self._round_of(weight) < 0]
        self._called.clear()

    def _open(
        self,
        module: nn.Module,
        weights: list[Weight],
        untouched: dict[Weight, Tensor],
        given: Shapes,
        tables: list[Table],
        is_nested: bool,
    ) -> None:
        samples = {weight: Probe.sample(tensor) for weight, tensor in untouched.items()}
        held, stack = weakref.ref(module), stacks.capture()
        load = Load(held, stack, weights, samples, given, tables, is_nested, self._round)
        self._waiting.append(load)

    def _own_tensors(self, entries: dict[Any, Any], stamps: dict[Weight, _Stamp]) -> set[str]:
        """The keys at which the script passed the model its own weights, from `state_dict()`."""
        own = {
            weight.key: value
            for weight, (_, _, address) in stamps.items()
            if isinstance(value := entries.get(weight.key), Tensor)
            and is_plain(value)
            and value.data_ptr() == address != 0
        }
        if len(own) == len(stamps) and not self._tables:
            return set()  # filled in place from a source that we do not see
        for probe in filter(None, (table.probe for table in self._tables)):
            for value in own.values():
                if value.shape == probe.shape and Probe.are_close(
                    probe.values, Probe.sample(value).tolist()
                ):
                    return set()  # filled in place from the file
        return set(own)

    # Judging them

    def _judge(self, load: Load) -> None:
        self._waiting.remove(load)
        if load.module() is None:
            return
        kept = {
            weight: Probe.sample(tensor)
            for weight in load.untouched
            if (tensor := weight.tensor) is not None and self._round_of(weight) < load.round
        }
        trained = self.engine.state.scratch(Origins).trained
        load.random = [w for w in kept if self._round_of(w) < 0 and w.owner() not in trained]
        pairs = [sample for weight, now in kept.items() for sample in (load.untouched[weight], now)]
        if kept:
            self._partial.append(load)
            self._calls_left = _CALLS_WATCHED
            self.read(pairs, partial(self._compared, load, list(kept)))

    def _compared(self, load: Load, kept: list[Weight], samples: list[Any]) -> None:
        """Leave out the layers that the script has written to by hand, and judge the rest."""
        pairs = zip(kept, samples[::2], samples[1::2], strict=True)
        written = {
            id(weight.owner()) for weight, old, new in pairs if not Probe.are_close(old, new)
        }
        load.untouched = {w: load.untouched[w] for w in kept if id(w.owner()) not in written}
        load.random = [weight for weight in load.random if weight in load.untouched]
        finding = load.failure()
        if finding:
            self.engine.report(finding, load.stack)
        is_settled = finding is not None and finding.severity == "warning"
        if load in self._partial and (is_settled or not load.may_predict_at_random()):
            self._partial.remove(load)

    def _round_of(self, weight: Weight) -> int:
        owner = weight.owner()
        return -1 if owner is None else self._rounds.get(owner, {}).get(weight.name, -1)

    def _watch_random_parts(self, called: nn.Module) -> None:
        """Find out whether they run: an auxiliary head does not, outside training."""
        owners = [o for load in self._partial for w in load.random if (o := w.owner()) is not None]
        for module in called.modules() if internals.is_compiled(called) else [called]:
            self._note_use(module)  # a compiled model hides its inner calls
        self._watched |= set(map(id, owners)) - self.engine.inner_modules
        self.engine.inner_modules |= self._watched

    def _note_use(self, module: nn.Module) -> None:
        for load in self._partial:
            load.ran.update(weight for weight in load.random if weight.owner() is module)

    def _forget(self) -> None:
        self._waiting.clear()
        self._partial.clear()


def _stamp(tensor: Tensor) -> _Stamp:
    return id(tensor), internals.version_of(tensor), tensor.data_ptr()


def _was_skipped(weight: Weight, tensor: Tensor, stamp: _Stamp, missing: set[str] | None) -> bool:
    """A key may be missing and its weight still be written: a hook renamed it, or it is tied."""
    is_missing = not tensor.is_inference() if missing is None else weight.key in missing
    return is_missing and _stamp(tensor) == stamp


def _are_related(loaded: nn.Module | None, called: nn.Module) -> bool:
    if loaded is None:
        return True  # to be dropped
    return any(m is loaded for m in called.modules()) or any(m is called for m in loaded.modules())
