"""Running a recorded call again, without changing the user's model or random state."""

import io
import random
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from copy import deepcopy
from itertools import takewhile
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detsan.sanitizer import internals
from detsan.sanitizer.internals import Arguments, Operator, OperatorMode
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.recording.calls import Call
from detsan.sanitizer.recording.snapshot import random_state_kept
from detsan.sanitizer.recording.trees import SMALL, blank_instance, tensors_in
from detsan.sanitizer.runtime.patches import Function, Patches

_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)


class NotRepeatableError(Exception):
    """The call cannot be run again: it needs other ranks, or its module or inputs are gone."""


class SoloMode(OperatorMode):
    """Refuses collectives. They would hang, because no other rank is rerunning the step."""

    def run(self, operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if "c10d" in operator.namespace:
            raise NotRepeatableError
        return operator(*args, **kwargs)


def rerun(
    call: Call, inputs: Any, mode: OperatorMode, then: Callable[[Any], Any] = lambda output: output
) -> Any:
    """Run the call on `inputs`, on a copy of its module, and return `then` of the output."""
    args, kwargs = inputs
    module = call.module()
    if module is None or any(tensor.is_meta for tensor in tensors_in(inputs)):
        raise NotRepeatableError
    with ExitStack() as context:
        frozen = (weight for weight in module.parameters() if not weight.requires_grad)
        context.enter_context(
            undisturbed([*module.buffers(), *frozen])
        )  # `forward` may update an EMA
        module = _copy_of(module, {})
        call.random.restore()
        context.enter_context(torch.set_grad_enabled(call.grad_enabled))
        context.enter_context(_in_new_threads_too(mode))
        for device_type, _ in internals.autocast_state():
            context.enter_context(torch.autocast(device_type, enabled=False))
        context.enter_context(mode)
        with ExitStack() as precision:
            for device_type, dtype in call.autocast:
                precision.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            output = module(*args, **kwargs)
        return then(output)


def as_first_run(call: Call, stack: stacks.Stack) -> stacks.Stack:
    """Convert a stack captured in `rerun` to the stack that the original call would have had."""
    return [*takewhile(lambda entry: entry[0] is not rerun.__code__, stack), *call.stack]


@contextmanager
def undisturbed(buffers: Iterable[Tensor] = ()) -> Iterator[None]:
    """Hide the block's output, and restore the buffers and the random state after it."""
    copies = [
        (buffer, buffer.detach().to("cpu", copy=True)) for buffer in buffers if _is_dense(buffer)
    ]
    silence = io.StringIO()
    try:
        with (
            random_state_kept(),
            internals.as_if_alone(),
            redirect_stdout(silence),
            redirect_stderr(silence),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        for buffer, saved in copies:
            buffer.data.copy_(saved)  # through .data, or a pending backward pass would object


def _is_dense(tensor: Tensor) -> bool:
    """False for what cannot be copied back: an expanded, sparse or lazy tensor."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_meta and 0 not in tensor.stride()


def _copy_of(module: nn.Module, copies: dict[int, nn.Module]) -> nn.Module:
    """A module with the same tensors and its own attributes, which `forward` may then change.

    Forward hooks are left out, since they usually write to something outside the module.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) not in copies:
        copy = copies[id(module)] = blank_instance(type(module))
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, copy)
            elif isinstance(value, Tensor) and value.numel() <= SMALL and value.grad_fn is None:
                value = value if value.requires_grad else value.clone()
            elif isinstance(value, torch.Generator):
                value = torch.Generator(value.device).set_state(value.get_state())
            elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                value = deepcopy(value)
            vars(copy)[name] = value.copy() if type(value) in _CONTAINERS else value
        internals.replace_submodules(copy, lambda child: _copy_of(child, copies))
        internals.drop_output_hooks(copy)
    return copies[id(module)]


@contextmanager
def _in_new_threads_too(mode: OperatorMode) -> Iterator[None]:
    """Apply the mode in new threads too, since DataParallel starts one thread per replica."""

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
