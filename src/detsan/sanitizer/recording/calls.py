"""The outermost module calls of the current step, kept so that they can be run again."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from detsan.sanitizer import internals
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.snapshot import MAX_BYTES, RandomState, Snapshot
from detsan.sanitizer.recording.trees import tensors_in

_MAX_KEPT = 8


@dataclass(eq=False)
class Call:
    module: Callable[[], nn.Module | None]  # a weak reference, which is None once it is deleted
    is_training: bool
    inputs: Snapshot  # of (args, kwargs)
    stack: stacks.Stack
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    random: RandomState = field(default_factory=RandomState.now)
    autocast: list[tuple[str, torch.dtype]] = field(default_factory=internals.autocast_state)
    frame: FrameType | None = None  # while it runs: the frame at which inner stacks may stop
    raised: int | None = None  # the id of its exception; the object would keep tensors alive

    @property
    def is_to_model(self) -> bool:
        """False for a loss module, which has no parameters."""
        return isinstance(self.module, weakref.ref)


class CallLog:
    """The calls that may be part of the next backward pass, and the latest call of any kind."""

    def __init__(self) -> None:
        self.running: Call | None = None
        self.latest: Call | None = None
        self.learning: deque[Call] = deque(maxlen=_MAX_KEPT)
        self.is_expired = False  # the next call belongs to another step

    def begin(
        self, module: nn.Module, args: Arguments, kwargs: Any, on_deletion: Callable[[Any], None]
    ) -> Call | None:
        """Record the call of a model or a loss module. None for others, such as transforms.

        `on_deletion` is called if the model is deleted while this call is kept.
        """
        reference: Callable[[], nn.Module | None]
        if _only_delegates(module):
            return None
        if self.latest and self.latest.is_to_model and self.latest.module() is module:
            reference = self.latest.module  # this saves a search for a parameter at every step
        elif next(iter(module.parameters()), None) is not None:
            reference = weakref.ref(module, on_deletion)
        elif any(tensor.requires_grad for tensor in tensors_in((args, kwargs))):
            reference = lambda: module  # noqa: E731  # often a temporary, as in MSELoss()(x, y)
        else:
            return None
        if self.is_expired:
            self.clear()
        room = MAX_BYTES - sum(call.inputs.nbytes for call in self.learning)
        inputs = Snapshot((args, kwargs), room)
        call = self.latest = Call(reference, module.training, inputs, stacks.capture())
        if call.grad_enabled:
            self.learning.append(call)
        return call

    @property
    def awaits_backward(self) -> bool:
        return not self.is_expired and any(call.is_training for call in self.learning)

    @property
    def has_lost_models(self) -> bool:
        """Whether the script has deleted every model that these calls went to."""
        models = [call.module for call in self._kept() if call.is_to_model]
        return bool(models) and all(model() is None for model in models)

    def release(self) -> None:
        for call in self._kept():
            call.inputs.release()

    def of_step(self) -> list[Call]:
        return list(self.learning) or list(filter(None, [self.latest]))

    def learning_modules(self) -> list[nn.Module]:
        return [module for call in self.learning if (module := call.module()) is not None]

    def clear(self) -> None:
        self.latest, self.is_expired = None, False
        self.learning.clear()

    def _kept(self) -> list[Call]:
        return [*self.learning, *filter(None, [self.latest])]


def _only_delegates(module: nn.Module) -> bool:
    """Whether this is a wrapper, such as DDP, that one rank alone cannot call again."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return True
    return "forward" in vars(module) and hasattr(module, "training_step")
