"""Loads that leave weights untouched."""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from detsan.findings import Finding, counted
from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Failure, Forward
from detsan.sanitizer.engine.loads import Load
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.checkpoints import Checkpoint, SavedWeights, Shapes, WeightProbe
from detsan.sanitizer.recording.weights import Weight, name_modules, owners_of, total_size

_RULE = "weights-not-loaded"
_MAX_OPEN = 16
_CALLS_WATCHED = 16  # to see whether a random part is used
_MAX_PREFIX_PARTS = 3
_NEXT_TO_NOTHING = 0.05
_SAME_MODEL = "Build the model with the settings that it was trained with"


class LoadCheck(Check):
    """Reports a load that missed most of a model, or left a part random that then predicts.

    A load is judged when its model is first called, since later loads and copies may complete it.
    A random part is reported only when the run ends, since training may still follow.
    """

    def init_state(self) -> None:
        self._waiting: deque[_PartialLoad] = deque(maxlen=_MAX_OPEN)  # for their model's first call
        self._random: deque[_PartialLoad] = deque(maxlen=_MAX_OPEN)  # they left a part random
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # since the latest load
        # The loads of one round may complete each other. A file or a model call begins a round.
        self._round_start = self._file_start = 1  # numbers of loads, as in `Origins`
        self._calls_left = 0
        self._stop_watching: Callable[[], None] = lambda: None

    def take_over(self, earlier: "LoadCheck") -> None:
        """A test may use a model that was loaded before it."""
        self._waiting = earlier._waiting
        self._random.extend(load for load in earlier._random if load.ran.isdisjoint(load.random))
        self._round_start, self._file_start = earlier._round_start, earlier._file_start
        self._calls_left = _CALLS_WATCHED
        for load in self._random:
            load.judged_at = 0

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._round_start = self._file_start = self.engine.origins.loads + 1

    def on_load(self, load: Load) -> None:
        origins = self.engine.origins
        if load.is_pretrained:
            self._round_start = origins.loads
        for earlier in self._random:
            if not earlier.ran:
                earlier.random = [w for w in earlier.random if not origins.latest_load(w)]
        self._called.clear()
        if self._needs_judging(load):
            self._waiting.append(_PartialLoad(load, self._round_start))
            self.resume_hooks()

    def on_forward(self, forward: Forward) -> None:
        module = forward.module
        self._stop_watching()
        self._forget_trained()
        if not (self._waiting or self._random):
            self.pause_hooks()
            return
        if module not in self._called:
            self._called.add(module)
            self._round_start = self.engine.origins.loads + 1
            for load in [load for load in self._waiting if _are_related(load.module(), module)]:
                self._judge(load)
        if self._calls_left and forward.phase != "train":
            self._calls_left -= 1
            self._watch_random_parts(module)

    def on_inner_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._note_use(module)

    def on_output(self, forward: Forward, output: Any) -> None:
        self._stop_watching()

    def on_failure(self, failure: Failure) -> None:
        self.init_state()  # training may have been about to begin

    def finish(self) -> None:
        self._forget_trained()
        if self.engine.stopper.cause:
            return
        for load in list(self._waiting):
            self._judge(load)
        self.engine.flush()
        for load in list(self._random):
            if not load.ran.isdisjoint(load.random):
                self._random.remove(load)
                finding = load.random_part()
                if self.engine.settings.is_interactive:  # the next cell may train that part
                    finding = replace(finding, severity="note")
                self.engine.report(finding, load.stack)

    def _needs_judging(self, load: Load) -> bool:
        origins, untouched = self.engine.origins, load.untouched
        if load.is_pretrained:
            # Many checkpoints lack a small part whose output nobody uses, such as BERT's pooler.
            is_reshaped = any(weight.key in load.given for weight in untouched)
            return is_reshaped or 2 * total_size(untouched) > total_size(load.weights)
        # Some trainers load nothing new when they average their norm statistics over a single
        # rank. The model may be an average, which no optimizer has trained.
        if not (load.given or load.tables) and self.engine.states.totals.steps:
            return False
        if not load.is_empty:
            return bool(untouched)
        if load.tables:
            return any(origins.latest_load(weight) < self._file_start for weight in untouched)
        return any(map(origins.is_random, untouched))

    def _judge(self, load: "_PartialLoad") -> None:
        origins = self.engine.origins
        self._waiting.remove(load)
        if load.module() is None:
            return
        kept = {
            weight: WeightProbe.sample(tensor)
            for weight in load.untouched
            if (tensor := weight.tensor) is not None
            and origins.latest_load(weight) < load.round_start
        }
        load.random = list(filter(origins.is_random, kept))
        load.judged_at = self.engine.states.totals.steps
        pairs = [sample for weight, now in kept.items() for sample in (load.untouched[weight], now)]
        if kept:
            self._random.append(load)
            self._calls_left = _CALLS_WATCHED
            self.read(pairs, partial(self._compared, load, list(kept)))

    def _compared(self, load: "_PartialLoad", kept: list[Weight], samples: list[Any]) -> None:
        """Leave out the layers that the script has written to by hand, and judge the rest."""
        pairs = zip(kept, samples[::2], samples[1::2], strict=True)
        written = {
            id(weight.owner()) for weight, old, new in pairs if not WeightProbe.are_close(old, new)
        }
        load.untouched = {w: load.untouched[w] for w in kept if id(w.owner()) not in written}
        load.random = [weight for weight in load.random if weight in load.untouched]
        finding = load.failure()
        if finding:
            self.engine.report(finding, load.stack)
        is_settled = finding is not None and finding.severity == "warning"
        if load in self._random and (is_settled or not load.may_predict_at_random()):
            self._random.remove(load)

    def _forget_trained(self) -> None:
        while self._random and self._random[0].judged_at != self.engine.states.totals.steps:
            self._random.popleft()

    def _watch_random_parts(self, called: nn.Module) -> None:
        """Find out whether they run: an auxiliary head does not, outside training."""
        for module in called.modules() if internals.is_compiled(called) else [called]:
            self._note_use(module)  # a compiled model hides its inner calls
        owners = owners_of(weight for load in self._random for weight in load.random)
        self._stop_watching = self.engine.watch_inner(*owners)

    def _note_use(self, module: nn.Module) -> None:
        for load in self._random:
            load.ran.update(weight for weight in load.random if weight.owner() is module)


def _are_related(loaded: nn.Module | None, called: nn.Module) -> bool:
    if loaded is None:
        return True  # to be dropped
    return any(m is loaded for m in called.modules()) or any(m is called for m in loaded.modules())


class _PartialLoad:
    """A load that left weights untouched. It holds none of the script's objects."""

    def __init__(self, load: Load, round_start: int) -> None:
        self.module, self.stack = weakref.ref(load.module), load.stack or stacks.capture()
        self.weights, self.given = load.weights, load.given
        self.tables, self.is_nested = load.tables, load.is_nested
        self.untouched = {
            weight: WeightProbe.sample(tensor) for weight, tensor in load.untouched.items()
        }
        self.round_start, self.judged_at = round_start, 0
        self.random: list[Weight] = []  # untouched, and never loaded or trained
        self.ran: set[Weight] = set()  # those of them whose layer has predicted
        self._keys = {weight.key for weight in load.weights}

    def failure(self) -> Finding | None:
        """The finding if the load missed most of the weights that it was meant to give."""
        wanted = {weight.key: weight.shape for weight in self.untouched}
        if not wanted:
            return None
        unused = {k: shape for k, shape in self.given.items() if k in wanted or k not in self._keys}
        if finding := self._misnamed(unused, wanted):
            return finding
        share = total_size(self.untouched) / max(total_size(self.weights), 1)
        if share <= 0.5:
            return None
        reshaped, saved = self._reshaped(wanted)
        if 2 * len(reshaped) > len(self._keys):
            return self._finding(self._other_shape(reshaped[0], saved), f"{_SAME_MODEL}.")
        if 2 * len(unused) > len(self.given) or len(wanted) == len(self.weights):
            return self._unmatched(unused, wanted, share)
        if filtered := self._filtered_out():
            return self._unmatched(filtered, wanted, share)
        return None

    def may_predict_at_random(self) -> bool:
        """Whether a part is random. LoRA's checkpoints only add to weights from elsewhere."""
        is_addition = (
            self.given.keys() <= self._keys
            and self.weights[0] in self.untouched
            and 2 * total_size(self.untouched) > total_size(self.weights)
        )
        return bool(self.random) and not is_addition

    def random_part(self) -> Finding:
        wanted = {weight.key: weight.shape for weight in self.random}
        part = name_modules(wanted, self._keys)
        message = f"the load left {part} with initial values, and the model predicts with them"
        reshaped, saved = self._reshaped(wanted)
        note = f"The checkpoint has no key {next(iter(wanted))}."
        remedy = "Load a checkpoint that holds this part, or train it before predicting."
        if reshaped:
            note = self._other_shape(reshaped[0], saved)
            remedy = f"{_SAME_MODEL}, such as its number of classes. Or train this part first."
        elif any(wanted.keys() & table.shapes.keys() for table in self.tables):
            note = "The checkpoint has this part, but it was not passed to load_state_dict."
            remedy = "Do not filter out its keys, or train it before predicting."
        elif renaming := _best_renaming(self._foreign(), wanted):
            remedy = f"{renaming.action} in the keys of this part."
        return Finding(_RULE, message, help=remedy, notes=(note,), evidence={"keys": list(wanted)})

    def _foreign(self) -> Shapes:
        return {key: shape for key, shape in self.given.items() if key not in self._keys}

    def _filtered_out(self) -> Shapes:
        """The file's keys that the model lacks, if the script kept what fits and that is little."""
        if total_size(self.random) < (1 - _NEXT_TO_NOTHING) * total_size(self.weights):
            return {}
        for table in self.tables:
            foreign = {key: shape for key, shape in table.shapes.items() if key not in self._keys}
            fitting = table.shapes.items() & {(w.key, w.shape) for w in self.weights}
            is_all_that_fits = fitting <= self.given.items() <= table.shapes.items()
            if is_all_that_fits and 2 * len(fitting) < len(table.shapes):
                return foreign
        return {}

    def _misnamed(self, unused: Shapes, wanted: Shapes) -> Finding | None:
        if unused:
            # A backbone may have most of the values in fewer tensors than the rest of the model.
            is_mostly_random = 2 * total_size(self.random) > total_size(self.weights)
            offered = min(len(self.given), len(wanted)) if is_mostly_random else len(self.given)
            return self._renamed(SavedWeights("", unused, None), wanted, offered)
        for table in self.tables:
            # A script that renames keys, or filters out keys that fit, does so on purpose.
            if self.given.keys() <= table.shapes.keys():
                absent = {
                    k: v for k, v in wanted.items() if self.is_nested or k not in table.shapes
                }
                if finding := self._renamed(table, absent, len(table.shapes)):
                    return finding
        return None

    def _renamed(self, table: SavedWeights, wanted: Shapes, offered: int) -> Finding | None:
        def is_most(matches: int) -> bool:
            return 2 * matches > min(offered, len(self.weights))

        entry = f"Load checkpoint{table.path}, and not the whole checkpoint."
        if self.is_nested and is_most(len(wanted.items() & table.shapes.items())):
            return self._finding(f"The weights are in its entry {table.path}.", entry)
        renaming = _best_renaming(table.shapes, wanted)
        if renaming is None or not is_most(renaming.matches):
            return None
        example = next(key for key in table.shapes if key.startswith(renaming.old))
        note = (
            f"The checkpoint has keys such as {example}. With the right prefix, "
            f"{renaming.matches:,} more would match by name and shape."
        )
        return self._finding(note, f"{entry} {renaming.help}" if self.is_nested else renaming.help)

    def _unmatched(self, unused: Shapes, wanted: Shapes, share: float) -> Finding:
        saved = unused or next((table.shapes for table in self.tables), {})
        if not saved:
            return self._finding("The state dict holds no weights.", is_certain=False)
        note = (
            f"The checkpoint has keys such as {next(iter(saved))}, "
            f"and the model expects {next(iter(wanted))}."
        )
        return self._finding(note, is_certain=share >= 1 - _NEXT_TO_NOTHING)

    def _reshaped(self, wanted: Shapes) -> tuple[list[str], Shapes]:
        """The keys that the checkpoint has in another shape, and all of its shapes."""
        sources = [self.given, *(table.shapes for table in self.tables)]
        pairs = (([k for k, v in wanted.items() if s.get(k, v) != v], s) for s in sources)
        return max(pairs, key=lambda pair: len(pair[0]))

    def _other_shape(self, key: str, saved: Shapes) -> str:
        shape = next(weight.shape for weight in self.weights if weight.key == key)
        return f"{key} has shape {saved[key]} in the checkpoint, and {shape} in the model."

    def _finding(self, note: str, remedy: str = "", is_certain: bool = True) -> Finding:
        keys, total = [weight.key for weight in self.untouched], len(self.weights)
        message = f"the load set none of the model's {counted(total, 'weight tensor')}"
        if len(keys) < total:
            part = name_modules(keys, self._keys)
            message = f"the load missed {len(keys):,} of {counted(total, 'weight tensor')}: {part}"
        return Finding(
            _RULE, message, "warning" if is_certain else "note", help=remedy, notes=(note,)
        )


@dataclass(frozen=True)
class _Renaming:
    """A change of prefix that makes a checkpoint's keys fit."""

    old: str  # the prefix in the checkpoint
    new: str  # the prefix in the model
    matches: int

    @property
    def action(self) -> str:
        if self.old and self.new:
            return f'Replace the prefix "{self.old}" with "{self.new}"'
        return f'Strip the prefix "{self.old}"' if self.old else f'Add the prefix "{self.new}"'

    @property
    def help(self) -> str:
        key = f'k.removeprefix("{self.old}")' if self.old else "k"
        key = f'"{self.new}" + {key}' if self.new else key
        return f"{self.action} before loading: {{{key}: v for k, v in state.items()}}."


def _best_renaming(saved: Shapes, wanted: Shapes) -> _Renaming | None:
    """The change of prefix under which most saved weights have a wanted name and shape."""
    prefixes = defaultdict(list)
    for key, shape in wanted.items():
        for prefix, rest in _splits(key):
            prefixes[rest, shape].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for key, shape in saved.items():
        for old, rest in _splits(key):
            votes.update((old, new) for new in prefixes.get((rest, shape), ()) if new != old)
    if not votes:
        return None
    old, new = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))))
    return _Renaming(old, new, votes[old, new])


def _splits(key: str) -> list[tuple[str, str]]:
    """Each way to cut the key into a prefix and the rest."""
    parts = key.split(".")
    cuts = range(min(len(parts), _MAX_PREFIX_PARTS + 1))
    return [("".join(f"{part}." for part in parts[:n]), ".".join(parts[n:])) for n in cuts]
