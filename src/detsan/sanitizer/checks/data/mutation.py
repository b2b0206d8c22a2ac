"""Stored annotations that change while their sample is loaded."""

import inspect
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from detsan.findings import Finding, Location
from detsan.findings.wording import numbers
from detsan.sanitizer.attribution.result import Attribution
from detsan.sanitizer.checks.data.mailbox import Mailbox
from detsan.sanitizer.checks.data.stored import Stored, stored_boxes
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Fetch, Served
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks

_FOLLOWED = 16  # samples of each dataset
_LOADS = 4  # of each of them: a random flip does not change the boxes every time
_MAX_DATASETS = 64
_ROUNDING = 1e-4


@dataclass
class _Followed:
    """A sample that is looked at before and after each of its first loads."""

    first: dict[str, Stored]  # what was stored before the first of them
    loads: int = 0
    left: dict[str, Stored] = field(default_factory=dict)  # by the latest load that changed it


@dataclass
class _Watch:
    samples: dict[int, _Followed] = field(default_factory=dict)
    room: int = _FOLLOWED


class MutationCheck(Check):
    """Compares the boxes that a dataset stores, before and after it loads a sample.

    It runs where the samples are loaded, since a worker has its own copy of the dataset. One change
    is no fault: a cache may be filled, or boxes clipped, on first use. And so a worker that lives
    for one epoch reports nothing, as its changes end with it.
    """

    covers = "stored annotations"
    runs_under_trainer = False

    def init_state(self) -> None:
        self._watches: dict[int, _Watch] = {}  # by the dataset's id

    def start(self) -> None:
        self._mailbox = Mailbox()
        self._is_over = False

    def on_fetch(self, fetch: Fetch) -> None:
        dataset, watch = fetch.dataset, self._watches.get(id(fetch.dataset))
        if self._is_over or (watch and not (watch.room or watch.samples)):
            return
        for key, stored in self._look(
            dataset, fetch.keys if fetch.collate else [fetch.keys]
        ).items():
            fetch.afterwards.append(partial(self._compare, dataset, key, stored))

    def on_served(self, served: Served) -> None:
        if served.loader_pass.prefetched and (finding := self._mailbox.take()):
            self._submit(finding)

    def _look(self, dataset: Any, keys: Any) -> dict[int, dict[str, Stored]]:
        if id(dataset) not in self._watches:
            if len(self._watches) == _MAX_DATASETS:
                del self._watches[next(iter(self._watches))]
            self._watches[id(dataset)] = _Watch()
        watch, before = self._watches[id(dataset)], {}
        for key in keys if isinstance(keys, list | tuple) else ():
            if isinstance(key, int | np.integer) and (watch.room or key in watch.samples):
                stored = before[int(key)] = stored_boxes(dataset, int(key))
                if key not in watch.samples:
                    watch.samples[int(key)], watch.room = _Followed(stored), watch.room - 1
        return before

    def _compare(self, dataset: Any, key: int, before: dict[str, Stored], *_: Any) -> None:
        samples = self._watches.get(id(dataset), _Watch()).samples
        if (sample := samples.get(key)) is None:  # another thread has finished with it
            return
        after = stored_boxes(dataset, key)
        sample.loads += 1
        if sample.loads == _LOADS:
            del samples[key]
        for path in filter(after.__contains__, before):
            old, new = before[path], after[path]
            # A table that began empty, and whose entry is replaced, only notes the latest result.
            first = sample.first.get(path)
            is_source = first.values.any() if first else old.record == new.record
            if not (is_source and _differ(old.values, new.values)):
                continue
            if path in sample.left and not _differ(sample.left[path].values, old.values):
                name = self.engine.states.names.name(dataset, key)
                self._deliver(replace(_finding(path, old, new), samples=(name,)))
                return
            sample.left[path] = new

    def _deliver(self, finding: Finding) -> None:
        if get_worker_info() and self._mailbox.is_connected:
            self._mailbox.post(finding)
            self._is_over = True
        else:
            self._submit(finding)

    def _submit(self, finding: Finding) -> None:
        if not self._is_over:
            self._is_over = True
            stack = (*stacks.resolve(stacks.capture()), *finding.stack)
            blame = Attribution(finding.samples)
            self.engine.submit(PendingFinding(replace(finding, stack=stack), [], lambda: blame))


def _differ(old: Any, new: Any) -> bool:
    """Shuffled rows are the same boxes."""
    if old.shape != new.shape or not old.any():
        return False
    old, new = (np.sort(np.atleast_2d(own), axis=0) for own in (old, new))
    return not np.allclose(old, new, rtol=_ROUNDING, atol=0, equal_nan=True)


def _finding(path: str, old: Stored, new: Stored) -> Finding:
    was, now = np.atleast_2d(old.values), np.atleast_2d(new.values)
    row = (was != now).any(1).argmax()
    code = getattr(inspect.unwrap(getattr(old.owner, "__getitem__", len)), "__code__", None)
    return Finding(
        "annotations-mutated",
        f"loading a sample changes {path}, in one epoch after another",
        help=f"Transform a copy: copy.deepcopy({path.partition('[')[0]}[...]).",
        stack=(Location(code.co_filename, code.co_firstlineno, code.co_name),) if code else (),
        notes=(f"The latest load turned {numbers(was[row])} into {numbers(now[row])}.",),
        evidence={"stored_in": path},
    )
