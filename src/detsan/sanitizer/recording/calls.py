"""The outermost module calls of the current step, kept so that they can be run again."""

import io
import random
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detsan.runtime.patches import Function, Patches
from detsan.sanitizer import internals
from detsan.sanitizer.internals import Arguments, Operator, OperatorMode
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.snapshot import RandomState, Snapshot
from detsan.sanitizer.recording.trees import tensors_in

_MAX_KEPT = 8


class NotRepeatableError(Exception):
    """The call cannot be run again by this process alone."""


@dataclass(eq=False)
class Call:
    module: nn.Module
    inputs: Snapshot  # of (args, kwargs)
    stack: stacks.Stack
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    random: RandomState = field(default_factory=RandomState.now)
    autocast: list[tuple[str, torch.dtype]] = field(default_factory=internals.autocast_state)
    frame_id: int = 0  # of the frame that it runs in, at which inner stacks may stop
    raised: int | None = None  # the id of its exception, which itself would keep tensors alive


class CallLog:
    """The calls that may have a part in the next backward pass, and the latest of any others."""

    def __init__(self) -> None:
        self.running: Call | None = None  # in any thread, so that replicas count as part of it
        self.latest: Call | None = None
        self.learning: deque[Call] = deque(maxlen=_MAX_KEPT)
        self._stale = False

    def begin(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> Call:
        if self._stale:
            self.clear()
        call = self.latest = Call(module, Snapshot((args, kwargs)), stacks.capture())
        if call.grad_enabled:
            self.learning.append(call)
        return call

    @property
    def awaits_backward(self) -> bool:
        return not self._stale and any(call.module.training for call in self.learning)

    def of_step(self) -> list[Call]:
        return list(self.learning) or list(filter(None, [self.latest]))

    def expire(self) -> None:
        """The next call belongs to another step."""
        self._stale = True

    def clear(self) -> None:
        self.latest, self._stale = None, False
        self.learning.clear()


def is_worth_keeping(module: nn.Module, args: Arguments) -> bool:
    """True of models and of loss modules. Transforms are modules too."""
    # These two only pass the call on, and cannot be called again by one rank alone.
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    if "forward" in vars(module) and hasattr(module, "training_step"):
        return False
    return next(module.parameters(), None) is not None or any(
        tensor.requires_grad for tensor in tensors_in(args)
    )


class SoloMode(OperatorMode):
    """Refuses collectives: no other rank is running the step again, so one would hang."""

    def run(self, operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if "c10d" in operator.namespace:
            raise NotRepeatableError
        return operator(*args, **kwargs)


def rerun(
    call: Call, inputs: Any, mode: OperatorMode, then: Callable[[Any], Any] = lambda output: output
) -> Any:
    """Run the call on `inputs` as it first ran, and return `then` of its output."""
    args, kwargs = inputs
    with ExitStack() as context:
        context.enter_context(undisturbed(call.module.buffers()))
        call.random.restore()
        context.enter_context(torch.set_grad_enabled(call.grad_enabled))
        context.enter_context(_in_new_threads_too(mode))
        for device_type, _ in internals.autocast_state():
            context.enter_context(torch.autocast(device_type, enabled=False))
        context.enter_context(mode)
        with ExitStack() as precision:
            for device_type, dtype in call.autocast:
                precision.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            output = call.module(*args, **kwargs)
        return then(output)


def as_first_run(call: Call, stack: stacks.Stack) -> stacks.Stack:
    """A stack that was taken in `rerun`, as it would have been in the call itself."""
    return [*takewhile(lambda entry: entry[0] is not rerun.__code__, stack), *call.stack]


@contextmanager
def undisturbed(buffers: Iterable[Tensor] = ()) -> Iterator[None]:
    """Run the user's code without a trace: no output, and no change to buffers or random state."""
    copies = [(buffer, buffer.clone()) for buffer in buffers]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    silence = io.StringIO()
    try:
        with (
            RandomState.now().borrowed(),
            internals.as_if_alone(),
            redirect_stdout(silence),
            redirect_stderr(silence),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for buffer, saved in copies:
            buffer.data.copy_(saved)  # through .data, or a pending backward pass would object


@contextmanager
def _in_new_threads_too(mode: OperatorMode) -> Iterator[None]:
    """Modes belong to one thread, and replicas each start their own."""

    def with_mode(original: Function) -> Function:
        def run(thread: threading.Thread) -> None:
            follower = _Follower(mode)
            with follower:
                original(thread)

        return run

    with Patches() as patches:
        patches.wrap(threading.Thread, "run", with_mode)
        yield


class _Follower(OperatorMode):
    def __init__(self, leader: OperatorMode) -> None:
        super().__init__()
        self._leader = leader

    def run(self, operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return self._leader.run(operator, args, kwargs)
