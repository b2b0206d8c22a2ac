"""Hiding our own work from torch.compile, from tracing, and from the script's modes.

Selective checkpointing and FLOP counters are such modes. The first numbers the operators that it
sees, so one more of ours would make it hand back the wrong tensors.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from detsan.sanitizer.internals.common import Arguments, Operator
from detsan.sanitizer.internals.devices import forbids_waits, waits_allowed
from detsan.sanitizer.runtime.patches import Function

is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False
)
_is_exporting: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_exporting", lambda: False
)
_is_in_functorch: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", lambda: False
)


def is_tracing() -> bool:
    """Whether operators are being traced or transformed. Our own would then be included."""
    return bool(torch._C._get_tracing_state()) or _is_exporting() or _is_in_functorch()


def hide_from_compiler(function: Function, with_callees: bool = True) -> Function:
    """Keep Dynamo from compiling this function's frames, without importing Dynamo."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or bool(
        getattr(module, "_compiled_call_impl", None)
    )


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module) if is_compiled(module) else module


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel and DistributedDataParallel."""
    module = uncompiled(module)
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(module.get_submodule("module")) if is_parallel else module


def has_compiled_code() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters.get("stats", {}).get("unique_graphs"))


_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack


class OperatorMode(TorchDispatchMode):
    """Sees every operator of its thread and of that thread's backward pass. It is slow."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.active = True

    def run(self, operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        """Turn the mode off. If the script has pushed a mode above it, it stays but is inactive."""
        self.active = False
        if _get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        return self.run(func, args, kwargs) if self.active else func(*args, **kwargs)


@dataclass(frozen=True)
class _ModeStack:
    """One of this thread's two stacks of modes."""

    size: Callable[[], int]
    at: Callable[[int], Any]
    pop: Callable[[], Any]
    push: Callable[[Any], None]

    @contextmanager
    def without_the_scripts(self) -> Iterator[None]:
        before = self._modes()
        try:
            self._set([mode for mode in before if not _is_the_scripts(mode)])
            yield
        finally:  # the block may have started or stopped a mode of ours
            now = self._modes()
            kept = [mode for mode in before if _is_the_scripts(mode) or mode in now]
            self._set(kept + [mode for mode in now if mode not in before])

    def _modes(self) -> list[Any]:
        """The modes, lowest first. A compiler's are left alone: its tensors need them."""
        modes = map(self.at, range(self.size()))
        return [mode for mode in modes if not hasattr(mode, "_mode_key")]

    def _set(self, modes: list[Any]) -> None:
        for _ in self._modes():
            self.pop()
        for mode in modes:
            self.push(mode)


_STACKS = (
    _ModeStack(
        _dispatch_modes,
        torch._C._get_dispatch_stack_at,
        partial(torch._C._pop_torch_dispatch_stack, None),
        torch._C._push_on_torch_dispatch_stack,
    ),
    _ModeStack(
        _function_modes,
        torch._C._get_function_stack_at,
        torch._C._pop_torch_function_stack,
        torch._C._push_on_torch_function_stack,
    ),
)


def _is_the_scripts(mode: object) -> bool:
    """False for the default device too, which the script's code needs when we run it again."""
    return not isinstance(mode, OperatorMode | DeviceContext)


def is_observed() -> bool:
    """Whether the script may notice our tensor work: through a mode, or by forbidding waits."""
    return bool(_dispatch_modes() or _function_modes()) or forbids_waits()


def unobserved() -> AbstractContextManager[None]:
    """A block of our own work, which the script's modes do not see and which may wait."""
    return _without_modes() if _dispatch_modes() or _function_modes() else waits_allowed()


@contextmanager
def _without_modes() -> Iterator[None]:
    with waits_allowed(), ExitStack() as hidden:
        for stack in _STACKS:
            if any(_is_the_scripts(stack.at(n)) for n in range(stack.size())):
                hidden.enter_context(stack.without_the_scripts())
        yield
