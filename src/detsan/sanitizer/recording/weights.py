"""Weights: referring to them without holding them, where they came from, and their names."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.findings.wording import listed
from detsan.sanitizer import internals

_STATISTICS = ("running_mean", "running_var")  # the only buffers that training is sure to change
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Weight:
    """A module's parameter or statistic. Even a weak reference to it would break `swap_tensors`."""

    key: str  # as in a state dict
    owner: weakref.ref[nn.Module]
    shape: tuple[int, ...]
    size: int

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def tensor(self) -> Tensor | None:
        """None if the script has since removed it."""
        value = getattr(self.owner(), self.name, None)
        return value if isinstance(value, Tensor) and is_plain(value) else None


class Origins:
    """Which weights are known not to be random. Checks read it, and only the engine writes it."""

    def __init__(self) -> None:
        self.loads = 0  # into modules, which are numbered from 1
        self.optimizer_loads = 0
        self.trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # For each layer, the latest load of each of its weights.
        self.loaded: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def note_load(self, model: nn.Module, written: Iterable[Weight]) -> None:
        self.loads += 1
        self._counts[model] = self.loads_into(model) + 1
        for weight in written:
            if (owner := weight.owner()) is not None:
                self.loaded.setdefault(owner, {})[weight.name] = self.loads

    def note_training(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            if model not in self.trained:
                self.trained.update(model.modules())

    def loads_into(self, model: nn.Module) -> int:
        return self._counts.get(model, 0)

    def latest_load(self, weight: Weight) -> int:
        """The number of the latest load that wrote this weight, or 0."""
        owner = weight.owner()
        return 0 if owner is None else self.loaded.get(owner, {}).get(weight.name, 0)

    def is_random(self, weight: Weight) -> bool:
        return not self.latest_load(weight) and weight.owner() not in self.trained

    def knows(self, layer: nn.Module) -> bool:
        return layer in self.loaded or layer in self.trained


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense and readable: not sharded, lazy, quantized or on the meta device."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.is_floating_point()
        and internals.has_values(tensor)
    )


def weights_of(model: nn.Module, prefix: str = "") -> Iterator[tuple[Weight, Tensor]]:
    """The model's parameters and running statistics, in order. A tied weight comes repeatedly."""
    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        statistics = [pair for pair in module.named_buffers("", False) if pair[0] in _STATISTICS]
        for name, tensor in (*module.named_parameters("", False), *statistics):
            if is_plain(tensor):
                key = f"{path}.{name}" if path else name
                yield Weight(key, weakref.ref(module), tuple(tensor.shape), tensor.numel()), tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def owners_of(weights: Iterable[Weight]) -> list[nn.Module]:
    return [owner for weight in weights if (owner := weight.owner()) is not None]


def total_size(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def checksums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One integer per tensor. Unlike a version counter, it shows writes through `.data` too."""
    return [tensor.detach().view(_INTEGERS[tensor.element_size()]).sum() for tensor in tensors]


def name_modules(keys: Iterable[str], all_keys: Iterable[str]) -> str:
    """The largest modules that hold only these keys: 'neck and head.cls'."""
    chosen = dict.fromkeys(keys)
    mixed = {path for key in all_keys if key not in chosen for path in _paths(key)}
    names = (next((path for path in _paths(key) if path not in mixed), key) for key in chosen)
    return listed(list(dict.fromkeys(names)))


def _paths(key: str) -> list[str]:
    """The modules above a key, outermost first."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]
