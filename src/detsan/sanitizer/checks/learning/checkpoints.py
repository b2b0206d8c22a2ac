"""What a checkpoint file holds. The summary keeps none of its tensors."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from detsan.sanitizer import internals
from detsan.sanitizer.checks.learning.weights import is_plain
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.import_hooks import when_imported
from detsan.sanitizer.runtime.patches import Function

Shapes = dict[str, tuple[int, ...]]

AVERAGED = re.compile(r"(^|[_.])(ema|swa|averaged?|avg)($|[_.])", re.IGNORECASE)
_COUNTER = re.compile(
    r"_?((start|first|begin|last|next|cur|curr|current|global|resume|n|i)_)?"
    r"(?:(?P<epoch>epoch|ep|e)|(?P<step>step|iter|iteration|itr|it))(_(idx|index|id|i|num))?"
)
_MAX_DEPTH = 3
_MAX_ENTRIES = 64  # a longer dict that holds no tensors is data, and no checkpoint
_PROBE_SIZE = 8


@dataclass(frozen=True)
class Probe:
    """A few values of one weight, by which to tell whether it has been copied somewhere."""

    shape: tuple[int, ...]
    values: list[float]

    @staticmethod
    def sample(tensor: Tensor) -> Tensor:
        flat = tensor.detach().flatten()
        return flat[:: len(flat) // _PROBE_SIZE + 1].to(torch.float32, copy=True)

    @staticmethod
    def are_close(one: Any, other: Any) -> bool:
        """Whether two samples are equal, but for a cast to half precision."""
        pairs = zip(one, other, strict=False)
        return all(abs(a - b) <= 0.01 * abs(a) + 1e-7 for a, b in pairs)


@dataclass
class Table:
    """A state dict."""

    path: str  # within the file, such as '["model"]'
    shapes: Shapes
    probe: Probe | None

    @property
    def is_averaged(self) -> bool:
        return any(AVERAGED.search(key) for key in self.path.split('"')[1::2])


@dataclass
class SavedOptimizer:
    path: str
    group_sizes: list[int]
    settings: dict[str, Any]  # of its first group; None for what is not a number
    has_state: bool


@dataclass
class SavedScheduler:
    path: str
    numbers: dict[str, float]


@dataclass
class Checkpoint:
    name: str
    stack: stacks.Stack
    tables: list[Table] = field(default_factory=list)
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    schedulers: list[SavedScheduler] = field(default_factory=list)
    counters: dict[str, set[int]] = field(default_factory=dict)  # by unit: "epoch" or "step"


def unit_of(name: str) -> str | None:
    """Whether a variable of this name says which epoch or step a run is at."""
    match = _COUNTER.fullmatch(name)
    return match and ("epoch" if match["epoch"] else "step")


def watch_files(engine: Engine, then: Callable[[Checkpoint], None]) -> None:
    """Call `then` for each file with weights or optimizer state that the script reads."""

    def watching(original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            content = original(*args, **kwargs)
            if not internals.is_compiling():
                note(content, args[0] if args else kwargs.get("f", kwargs.get("filename")))
            return content

        return internals.hide_from_compiler(load, with_callees=False)

    @internals.hide_from_compiler
    def note(content: Any, file: Any) -> None:
        if engine.is_watching and not engine.is_loading:
            with engine.shield():
                checkpoint = summarize(content, file)
                if checkpoint.tables or checkpoint.optimizers or checkpoint.schedulers:
                    then(checkpoint)

    def watch_safetensors(module: ModuleType) -> None:
        if hasattr(module, "load_file"):  # not yet, if this module is what imports torch
            engine.patches.wrap(module, "load_file", watching)

    is_original = torch.load is torch.serialization.load
    engine.patches.wrap(torch, "load", watching)
    if is_original:  # pickle finds the function under this name
        engine.patches.set(torch.serialization, "load", torch.load)
    engine.patches.callback(when_imported("safetensors.torch", watch_safetensors))


def summarize(content: Any, file: Any = None) -> Checkpoint:
    file = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    name = os.path.basename(file) if isinstance(file, str | os.PathLike) else "the checkpoint"
    checkpoint = Checkpoint(name, stacks.capture())
    for path, entries in _dicts(content, "", 0):
        if "param_groups" in entries and "state" in entries:
            checkpoint.optimizers += _optimizer(path, entries)
        elif "last_epoch" in entries and ("base_lrs" in entries or "_last_lr" in entries):
            numbers = {k: v for k, v in entries.items() if type(v) in (int, float)}
            checkpoint.schedulers.append(SavedScheduler(path, numbers))
        elif _is_table(entries):
            checkpoint.tables.append(_table(path, entries))
        elif path.count("[") <= 1:
            for key, value in entries.items():
                if type(value) is int and (unit := unit_of(str(key))):
                    checkpoint.counters.setdefault(unit, set()).add(value)
    return checkpoint


def shapes_in(entries: dict[Any, Any]) -> Shapes:
    return {
        key: tuple(value.shape)
        for key, value in entries.items()
        if isinstance(key, str) and isinstance(value, Tensor) and is_plain(value)
    }


def _dicts(node: Any, path: str, depth: int) -> Iterator[tuple[str, dict[Any, Any]]]:
    if isinstance(node, nn.Module):  # a pickled model. Its `state_dict` would run hooks
        yield path, dict(node.named_parameters()) | dict(node.named_buffers())
        return
    children: dict[Any, Any] = {}
    if isinstance(node, dict):
        children = dict(dict.items(node))
        yield path, children
    elif isinstance(node, list | tuple) and len(node) <= _MAX_ENTRIES:
        children = dict(enumerate(node))
    if depth < _MAX_DEPTH and len(children) <= _MAX_ENTRIES and "param_groups" not in children:
        for key, child in children.items():
            label = f'["{key}"]' if isinstance(key, str) else f"[{key}]"
            yield from _dicts(child, path + label, depth + 1)


def _is_table(entries: dict[Any, Any]) -> bool:
    return any(key.endswith("weight") for key in shapes_in(entries))


def _table(path: str, entries: dict[Any, Any]) -> Table:
    shapes = shapes_in(entries)
    key = next((key for key, shape in shapes.items() if len(shape) > 1), None)
    probe = Probe(shapes[key], Probe.sample(entries[key]).tolist()) if key else None
    return Table(path, shapes, probe)


def _optimizer(path: str, entries: dict[Any, Any]) -> list[SavedOptimizer]:
    groups, state = entries["param_groups"], entries["state"]
    if not (isinstance(groups, list) and groups and isinstance(state, dict)):
        return []
    if not all(isinstance(group, dict) and "params" in group for group in groups):
        return []
    settings = {k: v if type(v) in (int, float) else None for k, v in groups[0].items()}
    values = (value for each in state.values() if isinstance(each, dict) for value in each.values())
    has_state = any(isinstance(value, Tensor) for value in values)
    return [SavedOptimizer(path, [len(group["params"]) for group in groups], settings, has_state)]
