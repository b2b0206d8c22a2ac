"""Operators, and hooks around their kernels."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from operator import is_not
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer.internals.common import Arguments, Operator, Unavailable, need
from detsan.sanitizer.internals.modes import hide_from_compiler, unobserved
from detsan.sanitizer.runtime.patches import Function, Patches

_WAITING_MODULES = (
    "threading",
    "queue",
    "selectors",
    "socket",
    "multiprocessing.connection",
    "concurrent.futures.thread",
    "asyncio.base_events",
)
_INDEXING = ("aten::index.Tensor", "aten::_index_put_impl_")
_CPU, _CUDA = map(torch._C.DispatchKeySet, (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA))
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def find_operator(name: str) -> Operator | None:
    """The operator with a name such as 'aten::gather.out', or None if this torch lacks it."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    except (AttributeError, RuntimeError):
        return None


def operator_name(operator: Operator) -> str:
    schema = operator._schema
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def written_arguments(operator: Operator) -> list[int]:
    arguments = enumerate(operator._schema.arguments)
    return [n for n, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def is_view(operator: Operator) -> bool:
    returns = operator._schema.returns
    return bool(returns and returns[0].alias_info and not returns[0].alias_info.is_write)


def extension_namespaces() -> set[str]:
    """The names of the native operator libraries that are loaded, other than torchvision."""
    paths = map(Path, torch.ops.loaded_libraries)
    return {path.name.partition(".")[0] for path in paths if "torchvision" not in path.parts}


Before = Callable[[Arguments, dict[str, Any]], Any]  # returns the positional arguments to run with
After = Callable[[Operator, Arguments, Any], None]  # gets the result too


@dataclass
class _Hooks:
    library: Any  # its kernels are uninstalled when it is collected
    failed: Callable[[Exception], None] | None
    before: list[Before] = field(default_factory=list)
    after: list[After] = field(default_factory=list)
    rescue: Before | None = None
    skips_cpu: bool = False
    trusted: dict[int, CodeType] = field(default_factory=dict)  # by id, since hashing code is slow

    def uninstall(self) -> None:
        library, self.library = self.library, None
        if hasattr(library, "_destroy"):
            library._destroy()

    def run_after(self, operator: Operator, args: Arguments, result: Any) -> None:
        try:
            for after in self.after:
                after(operator, args, result)
        except Exception as error:
            if self.failed is None:
                raise
            self.failed(error)


class Kernels:
    """Python hooks that run around operators, on every device, in any thread and in TorchScript.

    They are registered at BackendSelect: below autograd, just above the real kernel. Operators are
    given by name. A name that this version of torch lacks is skipped.
    """

    def __init__(self, failed: Callable[[Exception], None] | None = None) -> None:
        """An exception from an `after` hook is passed to `failed`, and not to the script."""
        self._hooks: dict[str, _Hooks] = {}
        self._failed = failed
        self._is_closed = self._has_unused = False

    @staticmethod
    def probe() -> None:
        need(torch._C, "_dispatch_keyset_full_after")
        need(torch.ops.aten.index.Tensor, "_op_dk")

    def yield_to_compilers(self, patches: Patches, yielded: Callable[[], None]) -> None:
        """On an older torch, remove our kernels at the first FakeTensorMode, which they break."""

        def closing(original: Function) -> Function:
            def build(*args: Any, **kwargs: Any) -> None:
                self.close()
                yielded()
                original(*args, **kwargs)

            return build

        if not _can_redispatch():
            patches.wrap(torch._subclasses.FakeTensorMode, "__init__", closing)

    def before(self, name: str, hook: Before) -> None:
        if hooks := self._hooks_of(name):
            hooks.before.append(hook)

    def trust(self, name: str, caller: CodeType) -> None:
        """From now on, skip the `before` hooks when this function calls the operator."""
        self._hooks[name].trusted[id(caller)] = caller

    def rescue(self, name: str, hook: Before, skips_cpu: bool) -> None:
        """If the kernel raises IndexError, it is run once more with what the hook returns.

        With `skips_cpu`, that is enough on a CPU, and no `before` hook runs there.
        """
        if hooks := self._hooks_of(name):
            hooks.rescue, hooks.skips_cpu = hook, skips_cpu

    def after(self, name: str, hook: After) -> None:
        if hooks := self._hooks_of(name):
            hooks.after.append(hook)

    def remove(self, name: str, hook: After) -> None:
        hooks = self._hooks.get(name)
        if hooks and hook in hooks.after:
            hooks.after.remove(hook)
            self._has_unused = True

    def uninstall_unused(self) -> None:
        """Let operators with no hook left run at full speed again.

        Removing a kernel that another thread is about to run crashes the process, so this does
        nothing until all other threads are waiting.
        """
        if self._has_unused and _other_threads_wait():
            self._has_unused = False
            for name, hooks in list(self._hooks.items()):
                if not (hooks.before or hooks.after):
                    self._hooks.pop(name).uninstall()

    def take_over(self, earlier: "Kernels") -> None:
        """Take another's kernels without their hooks. This is safe while other threads run."""
        self._hooks, earlier._hooks = earlier._hooks, {}
        self._has_unused = True
        for hooks in self._hooks.values():
            hooks.failed, hooks.rescue, hooks.skips_cpu = self._failed, None, False
            for held in (hooks.before, hooks.after, hooks.trusted):
                held.clear()

    def close(self) -> None:
        self._is_closed = True
        while self._hooks:
            self._hooks.popitem()[1].uninstall()

    def _hooks_of(self, name: str) -> _Hooks | None:
        if name in self._hooks:
            return self._hooks[name]
        try:
            self.probe()
        except Unavailable:
            return None
        if self._is_closed or (operator := find_operator(name)) is None:
            return None
        library = torch.library.Library(operator.namespace, "IMPL")
        hooks = self._hooks[name] = _Hooks(library, self._failed)
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            # Composite operators are decomposed at the autograd key, or at the backend's key in
            # inference mode.
            for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
                hooks.library.impl(operator, _composite_kernel(operator, hooks), key)
        elif _can_redispatch():
            short_name = operator._schema.name.removeprefix("aten::")
            takes_numbers = torch._C._should_allow_numbers_as_tensors(short_name)
            kernel = _kernel(operator, hooks, operator._handle.redispatch_boxed, takes_numbers)
            # Passing the keys to Python costs a third of a call, so the commonest go without.
            if name in _INDEXING or _takes_one_tensor(operator):
                hooks.library.impl(operator, partial(kernel, None), "BackendSelect")
            else:
                hooks.library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        else:  # this redispatch accepts plain numbers, and adds its arguments' keys to CPU
            kernel = _kernel(operator, hooks, _old_redispatch(operator), takes_numbers=False)
            hooks.library.impl(operator, partial(kernel, _CPU), "BackendSelect")
        return hooks


def _other_threads_wait() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle through it would keep the script's locals alive
    return all(frame.f_globals.get("__name__") in _WAITING_MODULES for frame in frames.values())


def _can_redispatch() -> bool:
    return hasattr(getattr(torch.ops.aten.index.Tensor, "_handle", None), "redispatch_boxed")


@cache
def _takes_one_tensor(operator: Operator) -> bool:
    first, *others = (str(argument.type) for argument in operator._schema.arguments)
    return first == "Tensor" and not any("Tensor" in kind or "Device" in kind for kind in others)


def _kernel(
    operator: Operator, hooks: _Hooks, redispatch: Function, takes_numbers: bool
) -> Function:
    befores, afters, trusted, frame_at = hooks.before, hooks.after, hooks.trusted, sys._getframe
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    # A cache: key sets are slow to build, and each operator sees only a few.
    narrowed: dict[object, Any] = {}
    bits_of = getattr(torch._C.DispatchKeySet, "raw_repr", str)

    def kernel(given: Any, *args: Any, **kwargs: Any) -> Any:
        """`given` is None if the first argument decides where the operator runs."""
        first = args[0]
        if given is not None:
            keys = narrowed.get(bits := bits_of(given)) or narrowed.setdefault(bits, given & below)
        elif (
            type(first) is Tensor
            and first.layout is torch.strided
            and not (first.is_quantized or first.is_nested)
        ):
            keys = _CPU if first.is_cpu else _CUDA if first.is_cuda else _keys_of(args, kwargs)
        else:
            keys = _keys_of(args, kwargs)
        try:
            skips = (hooks.skips_cpu and keys is _CPU) or (
                trusted and id(frame_at(1).f_code) in trusted
            )
        except ValueError:  # a native thread called us
            skips = False
        for before in () if skips else befores:
            args = before(args, kwargs)
        if takes_numbers and not (isinstance(first, Tensor) and isinstance(args[1], Tensor)):
            result = _call_with_number(operator, keys, args, kwargs)
        else:
            try:
                result = redispatch(keys, *args, **kwargs)
            except IndexError:
                if hooks.rescue is None:
                    raise
                result = None
            except RuntimeError:
                if not (retry := _second_try(operator, keys, given is None, args, kwargs)):
                    raise
                return redispatch(*retry, **kwargs)
            if result is None and hooks.rescue:
                result = redispatch(keys, *hooks.rescue(args, kwargs), **kwargs)
        if afters:
            hooks.run_after(operator, args, result)
        return result

    return hide_from_compiler(kernel)


def _keys_of(args: Arguments, kwargs: dict[str, Any]) -> Any:
    """The keys that the dispatcher would go by: the arguments', and those that this thread adds."""
    keys = torch._C._dispatch_tls_local_include_set() | _CPU
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, Tensor):
                keys |= torch._C._dispatch_keys(item)
    return keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _second_try(
    operator: Operator, keys: Any, by_first: bool, args: Arguments, kwargs: dict[str, Any]
) -> list[Any] | None:
    """The keys and arguments with which a refused call may yet succeed. None if it is the script's.

    An index may be on another kind of device than the tensor, and then that device's kernel runs.
    """
    wanted = _keys_of(args, kwargs) if by_first else keys
    wrapped = _with_numbers_wrapped(operator, args)
    if wrapped is None and wanted.highestPriorityTypeId() == keys.highestPriorityTypeId():
        return None
    return [wanted, *(wrapped or args)]


def _call_with_number(operator: Operator, keys: Any, args: Arguments, kwargs: Any) -> Any:
    """Run an operator that got a Python number, as in `x / 2`, which redispatch rejects."""
    tensor = next((arg for arg in args[:2] if isinstance(arg, Tensor)), None)
    if tensor is not None and tensor.is_meta:  # a compiler is tracing, and needs only the dtype
        number = args[1] if tensor is args[0] else args[0]
        kind: Any = {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(number), number)
        stand_in = tensor.new_empty((), dtype=torch.result_type(tensor, kind))
        pair = (tensor, stand_in) if tensor is args[0] else (stand_in, tensor)
        return operator._handle.redispatch_boxed(keys, *pair, *args[2:], **kwargs)
    with torch._C._DisablePythonDispatcher():  # which would send it back to us
        return operator._op_dk(keys.highestPriorityTypeId(), *args, **kwargs)


def _with_numbers_wrapped(operator: Operator, args: Arguments) -> list[Any] | None:
    """The arguments with numbers turned into tensors where the schema needs one, or None.

    A traced constant arrives as a Python number, even at an operator that takes only tensors.
    """
    wrapped = [
        torch.tensor(value, dtype=_NUMBER_TYPES[type(value)], device="cpu")
        if type(value) in _NUMBER_TYPES and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]
    return wrapped if any(map(is_not, wrapped, args)) else None


def _old_redispatch(operator: Operator) -> Function:
    """A replacement for redispatch on an older torch, which also hides the keys from a kernel."""
    resolve = cache(partial(torch._ops.resolve_key, operator))

    def redispatch(keys: Any, *args: Any, **kwargs: Any) -> Any:
        key = resolve(_keys_of(args, kwargs).highestPriorityTypeId())
        with torch._C.DisableTorchFunction():
            return operator._op_dk(key, *args, **kwargs)

    return hide_from_compiler(redispatch)


def _composite_kernel(operator: Operator, hooks: _Hooks) -> Function:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with unobserved():  # unlike the other kernels, this one runs above the script's modes
            for before in hooks.before:
                args = before(args, kwargs)
        result = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with unobserved():
            hooks.run_after(operator, args, result)
        return result

    return hide_from_compiler(kernel)
