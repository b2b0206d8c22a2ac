"""Stored annotations that change while their sample is loaded, or while the script uses it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import getattr_static
from itertools import islice
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from detsan.detection.arrays import Floats
from detsan.findings import Finding, Location
from detsan.findings.wording import numbers
from detsan.sanitizer.attribution.finder import Attribution
from detsan.sanitizer.attribution.naming import layers_of
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.engine.events import Backward, Fetch, Served
from detsan.sanitizer.engine.pending import PendingFinding
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.mailbox import Mailbox
from detsan.sanitizer.recording.readback import read_arrays
from detsan.sanitizer.recording.timeline import LoaderPass

_MAX_DEPTH = 4
_MAX_ITEMS = 32  # of one container
_MAX_ROWS = 2048
_MAX_ARRAYS = 64
_PLAIN = (int, float, str, bool, type(None))
_COLUMNS = (4, 5, 6)  # a box, with or without a class and an image


@dataclass(frozen=True)
class Stored:
    values: Floats  # a copy, with 4 to 6 columns
    owner: type  # of the dataset that holds it
    record: int  # the id of what is stored for this index, or of the array that has it as a row
    memory: range  # its addresses, by which to tell whether a sample shares it


def stored_boxes(dataset: Any, index: int) -> dict[str, Stored]:
    """Whatever looks like boxes in the dataset's tables, by the expression that gives it."""
    found: dict[str, Stored] = {}
    for layer, layer_index in layers_of(dataset, index):
        tables = dict(_tables(layer))
        records = list(_records(tables, [layer_index]))
        # A list of ids or of file names may give the key to a dict.
        keys = [key for _, record, _ in records for key in _keys_in(record)]
        records += _records({n: t for n, t in tables.items() if isinstance(t, dict)}, keys)
        arrays = (
            (path, Stored(np.array(values, float), type(layer), identity, _memory(values)))
            for name, record, identity in records
            for path, values in _arrays(name, record, 0)
        )
        found.update(islice(arrays, _MAX_ARRAYS))
    return found


def _tables(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The dataset's attributes, theirs (as with pycocotools), and the globals that it reads."""
    for name, value in _attributes(dataset):
        yield f"self.{name}", value
        if not isinstance(value, Dataset):
            yield from ((f"self.{name}.{key}", inner) for key, inner in _attributes(value))
    load = getattr(type(dataset), "__getitem__", None)
    if isinstance(load, FunctionType):
        for name in load.__code__.co_names:
            yield name, getattr_static(type(dataset), name, load.__globals__.get(name))


def _keys_in(record: Any) -> Iterator[Any]:
    values = dict.values(record) if isinstance(record, dict) else [record]
    return (
        key
        for key in islice(values, _MAX_ITEMS)
        if isinstance(key, int | str | np.integer | PurePath)
    )


def _records(tables: dict[str, Any], keys: list[Any]) -> Iterator[tuple[str, Any, int]]:
    for name, table in tables.items():
        for key in keys:
            if isinstance(table, dict):
                record = dict.get(table, key)  # a defaultdict would add the key
                yield f"{name}[{key!r}]", record, id(record)
            elif type(table) in (list, tuple) and key < len(table):
                yield f"{name}[{key}]", table[key], id(table[key])
            elif _is_array(table) and table.ndim and key < len(table):
                yield f"{name}[{key}]", table[key], id(table)


def _arrays(path: str, node: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the arrays and lists that may hold boxes, without copying them."""
    inside: Iterable[tuple[str, Any]] = ()
    if _is_array(node):
        if node.ndim in (1, 2) and node.shape[-1] in _COLUMNS and len(node) <= _MAX_ROWS:
            values = read_arrays([node], together=False)[0] if isinstance(node, Tensor) else node
            if values.dtype.kind in "iuf":
                yield path, values
    elif isinstance(node, dict):
        inside = ((f"{path}[{key!r}]", value) for key, value in dict.items(node))
    elif not isinstance(node, list | tuple):
        inside = ((f"{path}.{name}", value) for name, value in _attributes(node))
    elif len(node) in _COLUMNS and all(isinstance(v, int | float | np.number) for v in node):
        yield path, node
    else:
        inside = ((f"{path}[{n}]", value) for n, value in enumerate(node))
    for name, child in islice(inside, _MAX_ITEMS if depth < _MAX_DEPTH else 0):
        if type(child) not in _PLAIN:
            yield from _arrays(name, child, depth + 1)


def _memory(values: Any) -> range:
    if not isinstance(values, np.ndarray):
        return range(id(values), id(values) + 1)
    return range(values.ctypes.data, values.ctypes.data + values.nbytes)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(value, "__dict__").items())  # no lazy proxy is woken
    except AttributeError:
        return []


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and not (value.is_sparse or value.is_nested or value.is_complex())
    return isinstance(value, np.ndarray)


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
    left_by_use: dict[str, Stored] = field(default_factory=dict)  # and by the latest such step


@dataclass
class _Lent:
    """Stored boxes that the script has got without a copy, as they were when it got them."""

    dataset: Any
    key: int
    sample: _Followed
    stored: dict[str, Stored]
    is_new: bool = True  # no backward pass has begun since


@dataclass
class _Watch:
    samples: dict[int, _Followed] = field(default_factory=dict)
    room: int = _FOLLOWED


class MutationCheck(Check):
    """Compares the boxes that a dataset stores, before and after it loads a sample.

    It runs where the samples are loaded, since a worker has its own copy of the dataset. One change
    is no fault: a cache may be filled, or boxes clipped, on first use. And so a worker that lives
    for one epoch reports nothing, as its changes end with it.

    Boxes that it hands out without a copy are compared again before the backward pass, since the
    model or the loop may transform them.
    """

    covers = "stored annotations"
    runs_under_trainer = False

    def init_state(self) -> None:
        self._watches: dict[int, _Watch] = {}  # by the dataset's id
        self._lent: dict[tuple[int, int], _Lent] = {}
        self.pause_hooks(self.before_backward)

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

    def on_batch(self, served: Served) -> None:
        if served.loader_pass.prefetched and (finding := self._mailbox.take()):
            self._submit(finding)

    def before_backward(self, backward: Backward) -> None:
        self.pause_hooks(self.before_backward)
        for key, lent in list(self._lent.items()):
            if lent.is_new and self._compare_lent(lent, _differ):
                self._lent.pop(key, None)
            lent.is_new = False

    def on_pass_end(self, loader_pass: LoaderPass) -> None:
        """Later changes count only if they rescale, as a script may store new labels on purpose."""
        lent, self._lent = self._lent, {}
        for each in lent.values() if loader_pass.exhausted else ():
            self._compare_lent(each, _is_rescaled)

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

    def _compare(
        self, dataset: Any, key: int, before: dict[str, Stored], loaded: list[Any], _batch: Any
    ) -> None:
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
                self._deliver(_finding(path, old, new, is_by_dataset=True), dataset, key)
                return
            sample.left[path] = new
        if after and not get_worker_info() and (shared := _shared_with(loaded, after)):
            self._lent[id(dataset), key] = _Lent(dataset, key, sample, shared)
            self.resume_hooks(self.before_backward)

    def _compare_lent(self, lent: _Lent, is_changed: Callable[[Floats, Floats], bool]) -> bool:
        """Return whether the script has changed them. The second time in a row is a finding."""
        now, left = stored_boxes(lent.dataset, lent.key), lent.sample.left_by_use
        changed = [
            (path, old, new)
            for path, old in lent.stored.items()
            if (new := now.get(path))
            and old.record == new.record
            and is_changed(old.values, new.values)
        ]
        for path, old, new in changed:
            if path in left and not _differ(left[path].values, old.values):
                self._deliver(_finding(path, old, new, is_by_dataset=False), lent.dataset, lent.key)
            left[path] = new
        return bool(changed)

    def _deliver(self, finding: Finding, dataset: Any, key: int) -> None:
        finding = replace(finding, samples=(self.engine.states.names.name(dataset, key),))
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
    old, new = (np.sort(np.atleast_2d(boxes), axis=0) for boxes in (old, new))
    return not np.allclose(old, new, rtol=_ROUNDING, atol=0, equal_nan=True)


def _is_rescaled(old: Floats, new: Floats) -> bool:
    """Whether the boxes differ by one factor for x and one for y."""
    if not _differ(old, new):
        return False
    factors = np.sort(new[old != 0] / old[old != 0])
    factors = factors[~np.isclose(factors, 1)]  # a column of classes stays
    steps = int((np.diff(factors) > _ROUNDING * factors[1:]).sum())
    return len(factors) > 2 and steps <= 1


def _shared_with(samples: list[Any], stored: dict[str, Stored]) -> dict[str, Stored]:
    starts = [_memory(values).start for each in samples for _, values in _arrays("", each, 0)]
    return {path: s for path, s in stored.items() if any(start in s.memory for start in starts)}


def _finding(path: str, old: Stored, new: Stored, is_by_dataset: bool) -> Finding:
    was, now = np.atleast_2d(old.values), np.atleast_2d(new.values)
    row = (was != now).any(1).argmax()
    code = getattr(inspect.unwrap(getattr(old.owner, "__getitem__", len)), "__code__", None)
    what = f"loading a sample changes {path}"
    if not is_by_dataset:
        what = f"the dataset returns {path} without a copy, and the loop or the model changes it"
    verb, event = ("Transform", "load") if is_by_dataset else ("Return", "step")
    return Finding(
        "annotations-mutated",
        f"{what}, in one epoch after another",
        help=f"{verb} a copy: copy.deepcopy({path.partition('[')[0]}[...]).",
        stack=(Location.in_code(code),) if code else (),
        notes=(f"The latest {event} turned {numbers(was[row])} into {numbers(now[row])}.",),
        evidence={"stored_in": path},
    )
