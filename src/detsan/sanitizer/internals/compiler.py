"""Keeping our hooks out of torch.compile and of tracing."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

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


def has_compiled_code() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters.get("stats", {}).get("unique_graphs"))
