"""Referring to weights without holding them, and naming them by their modules."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detsan.sanitizer import internals

_STATISTICS = ("running_mean", "running_var")  # the only buffers that training is sure to change
_NAMES_SHOWN = 3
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


@dataclass
class Origins:
    """The modules whose weights are known not to be random."""

    loaded: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    trained: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)

    def knows(self, module: nn.Module | None) -> bool:
        return module in self.loaded or module in self.trained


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


def listed(names: list[str]) -> str:
    shown = names[:_NAMES_SHOWN]
    if len(names) > _NAMES_SHOWN:
        shown.append(f"{len(names) - _NAMES_SHOWN} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _paths(key: str) -> list[str]:
    """The modules above a key, outermost first."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]
