"""What a checkpoint file holds. The summary keeps none of its tensors."""

import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.weights import is_plain

Shapes = dict[str, tuple[int, ...]]

_MAX_DEPTH = 3
_MAX_ENTRIES = 64  # a longer dict that holds no tensors is data, and no checkpoint
_PROBE_SIZE = 8


@dataclass(frozen=True)
class WeightProbe:
    """A few values of one weight, by which to tell whether it has been copied somewhere."""

    shape: tuple[int, ...]
    values: list[float]

    @staticmethod
    def sample(tensor: Tensor) -> Tensor:
        flat = tensor.detach().flatten()
        return flat[:: len(flat) // _PROBE_SIZE + 1].to(torch.float32, copy=True)

    def is_in(self, tensors: Iterable[Tensor]) -> bool:
        """Whether one of these is a copy of the weight. This waits for their device."""
        samples = (self.sample(each) for each in tensors if each.shape == self.shape)
        return any(self.are_close(self.values, sample.tolist()) for sample in samples)

    @staticmethod
    def are_close(one: Any, other: Any) -> bool:
        """Whether two samples are equal, but for a cast to half precision."""
        pairs = zip(one, other, strict=False)
        return all(abs(a - b) <= 0.01 * abs(a) + 1e-7 for a, b in pairs)


@dataclass
class SavedWeights:
    """The keys and shapes of a state dict."""

    path: str  # within the file, such as '["model"]'
    shapes: Shapes
    probe: WeightProbe | None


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
    """A file that the script has read, and where it did so."""

    name: str
    stack: stacks.Stack
    tables: list[SavedWeights] = field(default_factory=list)
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    schedulers: list[SavedScheduler] = field(default_factory=list)
    integers: dict[str, int] = field(default_factory=dict)  # by path; one may be the epoch
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)  # pickled whole


def last_key(path: str) -> str:
    """The innermost key of a path such as '["meta"]["epoch"]'."""
    return path.rpartition("[")[2].strip('"]')


def summarize(content: Any, file: Any = None) -> Checkpoint:
    file = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    name = os.path.basename(file) if isinstance(file, str | os.PathLike) else "the checkpoint"
    checkpoint = Checkpoint(name, stacks.capture())
    for path, entries in _parts(content, "", 0):
        if isinstance(entries, nn.Module):  # its `state_dict` would run hooks
            checkpoint.models.add(entries)
            entries = dict(entries.named_parameters()) | dict(entries.named_buffers())
        if "param_groups" in entries and "state" in entries:
            checkpoint.optimizers += _optimizer(path, entries)
        elif "last_epoch" in entries and ("base_lrs" in entries or "_last_lr" in entries):
            numbers = {k: v for k, v in entries.items() if type(v) in (int, float)}
            checkpoint.schedulers.append(SavedScheduler(path, numbers))
        elif _is_table(entries):
            checkpoint.tables.append(_table(path, entries))
        elif path.count("[") <= 1 and len(entries) <= _MAX_ENTRIES:
            checkpoint.integers |= {
                path + _label(key): value for key, value in entries.items() if type(value) is int
            }
    return checkpoint


def shapes_in(entries: dict[Any, Any]) -> Shapes:
    return {
        key: tuple(value.shape)
        for key, value in entries.items()
        if isinstance(key, str) and isinstance(value, Tensor) and is_plain(value)
    }


def _parts(node: Any, path: str, depth: int) -> Iterator[tuple[str, dict[Any, Any] | nn.Module]]:
    """The dicts and the pickled models in a file's content, with their paths."""
    if isinstance(node, nn.Module):
        yield path, node
        return
    children: dict[Any, Any] = {}
    if isinstance(node, dict):
        children = dict(dict.items(node))
        yield path, children
    elif isinstance(node, list | tuple) and len(node) <= _MAX_ENTRIES:
        children = dict(enumerate(node))
    if depth < _MAX_DEPTH and len(children) <= _MAX_ENTRIES and "param_groups" not in children:
        for key, child in children.items():
            yield from _parts(child, path + _label(key), depth + 1)


def _label(key: Any) -> str:
    return f'["{key}"]' if isinstance(key, str) else f"[{key}]"


def _is_table(entries: dict[Any, Any]) -> bool:
    return any(key.endswith("weight") for key in shapes_in(entries))


def _table(path: str, entries: dict[Any, Any]) -> SavedWeights:
    shapes = shapes_in(entries)
    key = next((key for key, shape in shapes.items() if len(shape) > 1), None)
    probe = WeightProbe(shapes[key], WeightProbe.sample(entries[key]).tolist()) if key else None
    return SavedWeights(path, shapes, probe)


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
