"""Which weights one job trains. A sweep runs many jobs in one process."""

import weakref
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer


class TrainedWeights:
    """The optimizers that have stepped in a job and the models that they train, all held weakly.

    It holds no reference to a parameter: even a weak one makes `torch.utils.swap_tensors` fail.
    """

    def __init__(self) -> None:
        self.has_stepped = False
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = (
            weakref.WeakValueDictionary()
        )
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @property
    def is_alive(self) -> bool:
        return bool(self._optimizers or self._models)

    def add(self, optimizer: Optimizer, called: Iterable[nn.Module]) -> None:
        """Add an optimizer, and those of its step's modules that it trains."""
        self.has_stepped, self._optimizers[id(optimizer)] = True, optimizer
        own = _parameter_ids(optimizer)
        for module in called:
            if not own.isdisjoint(map(id, module.parameters())):
                self._models[id(module)] = module

    def has(self, trainee: Optimizer | nn.Module) -> bool:
        return id(trainee) in self._optimizers or id(trainee) in self._models

    def overlaps(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer has a parameter of this job."""
        known = {id(weight) for model in self._models.values() for weight in model.parameters()}
        known.update(*map(_parameter_ids, self._optimizers.values()))
        return not known.isdisjoint(_parameter_ids(optimizer))


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}
