"""Replicas of a data-parallel model that hold different weights, or get the same samples."""

import time
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from detsan.detection.images import find_images
from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.checks.ranks.drift import Context, Drift, WriteProbe, describe
from detsan.sanitizer.checks.ranks.fingerprints import (
    Exchange,
    Fingerprint,
    checksums_of,
    differing,
)
from detsan.sanitizer.engine.check import Check, sampled
from detsan.sanitizer.engine.events import Backward
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.trees import tensors_in
from detsan.sanitizer.recording.weights import Weight, is_plain, parameters_of, weights_of

_FIRST_UPDATES = 8  # are all compared. Then one per doubling, and at last one in `_MAX_GAP`
_MAX_GAP = 256
_SAME_BATCHES = 4
_MAX_INPUTS = 32
_MAX_OPTIMIZERS = 4  # some scripts have one for each parameter
_MAX_CONTEXTS = 16
_UNSEEN = "whether the ranks hold the same weights ({})"


@dataclass
class _Replica:
    """The weights of one optimizer, which other ranks may have too."""

    exchange: Exchange
    optimizer: weakref.ref[Optimizer]
    model: weakref.ref[nn.Module]  # its DDP, if it has one
    is_replicated: bool  # it has a DDP, or its gradients have been seen to be averaged by hand
    may_be_local: bool  # it has stepped on gradients that no DDP averaged
    collectives: int  # that had been run at its first step
    period: tuple[int, int] | None = None
    contexts: dict[int, Context] = field(default_factory=dict)  # by the update
    has_answer: bool = False
    shared_batches: set[str] | None = field(default_factory=set)  # None once that is settled
    drift: Drift | None = None
    probe: WriteProbe | None = None  # the only thing that is done at every step
    is_rewritten: bool = False
    is_over: bool = False


class ReplicaCheck(Check):
    """Compares fingerprints with the next rank's, in a few sampled steps.

    Weights that DDP is told to ignore, that lie outside it or that are sharded are left out. So
    are those that the script brings together again, as local SGD does.
    """

    runs_under_trainer = False

    def init_state(self) -> None:
        self._started = time.time()
        # For each DDP: its name among the ranks, and the ids of the weights that it averages.
        self._wrappers = weakref.WeakKeyDictionary[DistributedDataParallel, tuple[str, set[int]]]()
        self._names: Counter[str] = Counter()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._replicas: list[_Replica] = []
        self._switch_hooks()

    def on_wrap(self, wrapper: DistributedDataParallel) -> None:
        averaged = set(map(id, internals.reduced_parameters(wrapper).values()))
        name = self._numbered(f"wrapper of {internals.ranks_of(wrapper)}")
        self._wrappers[wrapper] = name, averaged
        self._known.clear()  # an optimizer may outlive its model's first wrapper

    @sampled
    def before_step(self, optimizer: Optimizer) -> None:
        if not self.engine.is_launched or internals.world_size() == 1:
            return
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._add(optimizer)
        update = self.engine.state.timeline.updates.get(optimizer, 0)
        period = min(update, _FIRST_UPDATES), update // _MAX_GAP or -update.bit_length()
        for replica in self._replicas:
            self._compare(replica)
            is_due = replica.optimizer() is optimizer and replica.period != period
            if is_due and not replica.is_over and (model := replica.model()) is not None:
                replica.period = period
                if self._is_comparable(replica, model):
                    self._take_fingerprint(replica, model, optimizer, update)

    def after_step(self, optimizer: Optimizer) -> None:
        for replica in self._replicas:
            if replica.probe and replica.optimizer() is optimizer:
                replica.probe.note_step()

    def before_backward(self, backward: Backward) -> None:
        for replica in self._replicas:
            if replica.probe:
                replica.probe.note_use()

    def finish(self) -> None:
        if self.engine.stopper.cause or self.engine.is_device_dead:
            return
        for replica in self._replicas:
            self._close(replica)

    def _close(self, replica: _Replica) -> None:
        """Judge a replica that takes no more steps."""
        self._read_changes(replica)
        self.engine.flush()
        self._compare(replica)
        is_unanswered = not replica.has_answer and len(replica.contexts) >= _FIRST_UPDATES
        if replica.drift:
            self._report_drift(replica, replica.drift)
        elif is_unanswered and replica.is_replicated:
            self.engine.reporter.cannot_see(_UNSEEN.format("another rank's did not arrive"))

    def _numbered(self, kind: str) -> str:
        """A name that the ranks agree on, since they build these in the same order."""
        self._names[kind] += 1
        return f"{kind}, number {self._names[kind]}"

    def _add(self, optimizer: Optimizer) -> None:
        for replica in self._replicas[:]:
            if replica.optimizer() is None or replica.model() is None:
                self._close(replica)
                self._replicas.remove(replica)
        held = set(map(id, parameters_of(optimizer)))
        candidates = list(self._wrappers) or self.engine.state.calls.learning_modules()
        model = next((m for m in candidates if not held.isdisjoint(map(id, m.parameters()))), None)
        is_followed = any(r.optimizer() is optimizer and r.model() is model for r in self._replicas)
        if model is None or is_followed or len(self._replicas) >= _MAX_OPTIMIZERS:
            return
        name, ranks = "unwrapped", list(range(internals.world_size()))
        if isinstance(model, DistributedDataParallel):
            name, ranks = self._wrappers[model][0], internals.ranks_of(model)
        if len(ranks) > 1 and (journal := self.engine.journal):
            name = f"{internals.store_address()} {self._numbered(f'optimizer of {name}')}"
            job = journal.folder.live / "ranks" / internals.job_name()
            folder, rank = job / sha256(name.encode()).hexdigest()[:16], self._rank()
            is_wrapped = model in self._wrappers
            exchange = Exchange(folder, rank, ranks, self._started)
            references = weakref.ref(optimizer), weakref.ref(model)
            replica = _Replica(exchange, *references, is_wrapped, not is_wrapped, _collectives())
            self._replicas.append(replica)

    def _rank(self) -> int:
        return self.engine.state.timeline.rank() or 0

    # Fingerprints

    def _is_comparable(self, replica: _Replica, model: nn.Module) -> bool:
        if isinstance(model, DistributedDataParallel) and (why := internals.may_drift(model)):
            self.engine.reporter.cannot_see(_UNSEEN.format(why))
            self._end(replica)
        elif not replica.is_replicated and len(replica.contexts) > _FIRST_UPDATES:
            self._end(replica)  # shards, the stages of a pipeline, or models of their own
        return not replica.is_over

    def _take_fingerprint(
        self, replica: _Replica, model: nn.Module, optimizer: Optimizer, update: int
    ) -> None:
        context = replica.contexts[update] = self._context(model)
        if len(replica.contexts) > _MAX_CONTEXTS:
            del replica.contexts[min(replica.contexts)]
        shared = _shared_weights(model, optimizer)
        if (context.is_unsynced or context.bypassed_at) and not replica.may_be_local:
            # Such ranks run at their own pace, so the peer's answer may come after an averaging.
            replica.may_be_local = True
            self._watch_writes(replica, shared)
        weights = {weight.key: tensor for weight, tensor in shared}
        gradients = {name: each.grad for name, each in weights.items() if each.grad is not None}
        gradients = {name: each for name, each in gradients.items() if is_plain(each)}
        inputs, files = self._samples() if update < _FIRST_UPDATES else ([], [])
        rates = [g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), float)]
        names = list(weights), list(gradients)

        def post(values: list[Any]) -> None:
            *tables, given = (each.tolist() for each in values)
            first, second = (dict(zip(*p, strict=True)) for p in zip(names, tables, strict=True))
            mine = Fingerprint(update, first, second, given, files, rates, replica.is_rewritten)
            replica.exchange.post(mine)
            self._compare(replica)
            epoch, drift = context.step_info.get("epoch"), replica.drift
            if drift and drift.has_lasted(update, epoch, replica.may_be_local):
                self._report_drift(replica, drift)

        self._read_changes(replica)
        groups = list(weights.values()), list(gradients.values()), inputs
        self.read([checksums_of(group) for group in groups], post)

    def _context(self, model: nn.Module) -> Context:
        state, bypassed_at, is_unsynced = self.engine.state, None, False
        if isinstance(model, DistributedDataParallel):
            layers = set(map(id, model.module.modules()))
            calls = [call for call in state.calls.learning if call.is_to_model]
            if calls and all(id(c.module()) in layers and not _is_in_wrapper(c) for c in calls):
                bypassed_at = calls[0].stack
            is_unsynced = not model.require_forward_param_sync
        return Context(stacks.capture(), state.timeline.step_info(), bypassed_at, is_unsynced)

    def _samples(self) -> tuple[list[Tensor], list[str]]:
        """The tensors that this step's modules got, and the files that its whole batch is from."""
        state = self.engine.state
        trees = [call.inputs.tree for call in state.calls.learning]
        data = (t for t in tensors_in(trees) if _is_data(t))
        inputs, batch = list(islice(data, _MAX_INPUTS)), state.finder.batches.newest
        if not (trees and batch and batch.loader_pass.sampling.takes_all):
            return inputs, []
        names, dataset = self.engine.states.names, batch.loader_pass.dataset
        files = [file for key in batch.keys if (file := names.opened_file(dataset, key))]
        # A script may load the same batch on every rank, and then take a slice of it.
        is_whole = len(files) == len(batch.keys) == len(find_images(trees[0]))
        return inputs, files if is_whole else []

    def _read_changes(self, replica: _Replica) -> None:
        if replica.probe and (changes := replica.probe.take_changes()):
            self.read(changes, partial(self._changes_read, replica))

    def _changes_read(self, replica: _Replica, has_changed: list[Any]) -> None:
        if has_changed[0]:
            replica.is_rewritten = True
            self._forget_drift(replica)

    # Comparing

    def _compare(self, replica: _Replica) -> None:
        for mine, theirs in () if replica.is_over else replica.exchange.pairs():
            if replica.is_over or (context := replica.contexts.get(mine.update)) is None:
                continue
            replica.has_answer = True
            names = differing(mine.weights, theirs.weights)
            is_averaged = mine.has_gradients_of(theirs)
            if is_averaged and (names or mine.inputs != theirs.inputs):
                replica.is_replicated = True
            is_twin = replica.is_replicated or (is_averaged and not names)
            self._compare_samples(replica, mine, theirs if is_twin else None, context)
            if replica.drift and not names:
                replica.is_rewritten = True  # they have been brought together again
            replica.is_rewritten |= replica.may_be_local and theirs.is_rewritten
            if replica.is_rewritten or (is_averaged and not names):
                self._forget_drift(replica)
            elif names and replica.is_replicated and replica.drift is None:
                self._begin_drift(replica, mine, theirs, context)

    def _compare_samples(
        self, replica: _Replica, mine: Fingerprint, theirs: Fingerprint | None, context: Context
    ) -> None:
        if (batches := replica.shared_batches) is None:
            return
        is_equal = theirs is not None and bool(mine.inputs) and mine.inputs == theirs.inputs
        if not (is_equal or (theirs and mine.files and mine.files == theirs.files)):
            replica.shared_batches = None
            return
        # One batch that is used again and again is a test or a benchmark, and so counts once.
        batches.add(str(mine.files or mine.inputs))
        if len(batches) == _SAME_BATCHES:
            replica.shared_batches = None
            if not replica.is_replicated and _collectives() - replica.collectives < mine.update:
                return  # ranks that exchange nothing each train a copy of their own
            ranks = sorted([replica.exchange.rank, replica.exchange.peer])
            finding = Finding(
                "ranks-share-samples",
                f"ranks {ranks[0]} and {ranks[1]} train on the same "
                f"{'inputs' if is_equal else 'files'} at each of their first steps",
                certainty="proven" if is_equal and replica.is_replicated else "likely",
                evidence={"ranks": ranks},
            )
            self._report_once(finding, context)

    def _begin_drift(
        self, replica: _Replica, mine: Fingerprint, theirs: Fingerprint, context: Context
    ) -> None:
        model, optimizer, late = replica.model(), replica.optimizer(), set()
        weights = _shared_weights(model, optimizer) if model is not None and optimizer else []
        if isinstance(model, DistributedDataParallel):
            late = {w.key for w, tensor in weights if id(tensor) not in self._wrappers[model][1]}
        ranks = [replica.exchange.rank, replica.exchange.peer]
        finding = describe(mine, theirs, ranks, context, late)
        replica.drift = Drift(finding, context, mine.update)
        if replica.probe is None:
            names = finding.evidence["parameters"]
            self._watch_writes(replica, [pair for pair in weights if pair[0].key in names])

    def _watch_writes(self, replica: _Replica, weights: list[tuple[Weight, Tensor]]) -> None:
        replica.probe = WriteProbe(weights[0][0]) if weights else None
        self._switch_hooks()

    def _report_drift(self, replica: _Replica, drift: Drift) -> None:
        self._end(replica)
        self._report_once(drift.finding, drift.context)

    def _report_once(self, finding: Finding, context: Context) -> None:
        """Report it from one rank only, since its neighbor reaches the same conclusion."""
        key = f"{finding.rule} {stacks.place_of(context.stack)}"
        if (journal := self.engine.journal) and journal.folder.claim(key):
            self.engine.submit(PendingFinding(finding, context.stack, step_info=context.step_info))

    def _end(self, replica: _Replica) -> None:
        replica.is_over = True
        self._forget_drift(replica)

    def _forget_drift(self, replica: _Replica) -> None:
        replica.drift = replica.probe = None
        self._switch_hooks()

    def _switch_hooks(self) -> None:
        is_needed = any(replica.probe for replica in self._replicas)
        switch = self.resume_hooks if is_needed else self.pause_hooks
        switch(self.after_step, self.before_backward)


def _shared_weights(model: nn.Module, optimizer: Optimizer) -> list[tuple[Weight, Tensor]]:
    """The model's weights that the optimizer holds, but for those that DDP is told to ignore."""
    held = set(map(id, parameters_of(optimizer)))
    if isinstance(model, DistributedDataParallel):
        ignored, model = model.parameters_to_ignore, model.module
        named = model.named_parameters(remove_duplicate=False)
        held -= {id(each) for name, each in named if name in ignored or f".{name}" in ignored}
    return [(weight, tensor) for weight, tensor in weights_of(model) if id(tensor) in held]


def _collectives() -> int:
    """The number of collectives that this rank has begun, or 0 if torch does not count them."""
    try:
        return sum(enqueued for enqueued, _ in internals.collective_counters().groups)
    except internals.Unavailable:
        return 0


def _is_in_wrapper(call: Call) -> bool:
    return any(code is DistributedDataParallel.forward.__code__ for code, _ in call.stack)


def _is_data(tensor: Tensor) -> bool:
    """Whether it is a dense input of real numbers, and not another module's output."""
    is_dense = not (tensor.is_sparse or tensor.is_quantized or tensor.is_complex())
    return is_dense and not tensor.requires_grad and internals.has_values(tensor)
