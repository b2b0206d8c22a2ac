"""Every use of torch's private API.

Each hook raises `Unavailable` on a torch that lacks what it needs, and the session then says what
is not checked and carries on.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.data import dataloader

from detsan.launcher.patches import Function, Patches

Operator = Any  # torch._ops.OpOverload
Node = Any  # torch.autograd.graph.Node, whose useful attributes differ by subclass
Arguments = tuple[Any, ...]


class Unavailable(Exception):  # noqa: N818
    """This torch lacks a hook."""


def _need(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Unavailable(f"torch {torch.__version__} has no {name}")


# torch.compile

is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False
)


def is_tracing() -> bool:
    return bool(torch._C._get_tracing_state())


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


# The dispatcher


def find_operator(name: str) -> Operator | None:
    """'aten::gather.out' as an operator, or None where this torch has no such one."""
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
    """The operator libraries beyond torch's own that this process has loaded native code for."""
    paths = [path for path in torch.ops.loaded_libraries if "/torchvision/" not in path]
    return {path.rpartition("/")[2].partition(".")[0] for path in paths}


Before = Callable[[Arguments, dict[str, Any]], Any]  # returns the positional arguments to run with
After = Callable[[Operator, Arguments, Any], None]  # gets the result too


@dataclass
class _Hooks:
    library: Any  # its kernels are uninstalled when it is collected
    before: list[Before] = field(default_factory=list)
    after: list[After] = field(default_factory=list)
    rescue: Before | None = None


class Kernels:
    """Python functions that run around operators, on every device, in any thread and in
    TorchScript. They sit at BackendSelect: below autograd, just above the real kernel.

    Operators go by name. One that this torch lacks is passed over.
    """

    def __init__(self) -> None:
        self._hooks: dict[str, _Hooks] = {}

    @staticmethod
    def probe() -> None:
        _need(torch._C, "_dispatch_keyset_full_after")
        _need(getattr(torch.ops.aten.index.Tensor, "_handle", None), "redispatch_boxed")

    def before(self, name: str, hook: Before) -> None:
        if hooks := self._hooks_of(name):
            hooks.before.append(hook)

    def rescue(self, name: str, hook: Before) -> None:
        """If the kernel raises IndexError, it is run once more with what the hook returns."""
        if hooks := self._hooks_of(name):
            hooks.rescue = hook

    def after(self, name: str, hook: After) -> None:
        if hooks := self._hooks_of(name):
            hooks.after.append(hook)

    def remove(self, name: str, hook: After) -> None:
        """An operator with no hook left runs at full speed again."""
        hooks = self._hooks.get(name)
        if hooks and hook in hooks.after:
            hooks.after.remove(hook)
            if not hooks.before and not hooks.after:
                self._hooks.pop(name).library._destroy()

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].library._destroy()

    def _hooks_of(self, name: str) -> _Hooks | None:
        if name in self._hooks:
            return self._hooks[name]
        try:
            self.probe()
        except Unavailable:
            return None
        if (operator := find_operator(name)) is None:
            return None
        hooks = self._hooks[name] = _Hooks(torch.library.Library(operator.namespace, "IMPL"))
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            # These are taken apart at the autograd key, or at the backend's in inference mode.
            for key in ("AutogradCPU", "AutogradCUDA", "BackendSelect"):
                hooks.library.impl(operator, _composite_kernel(operator, hooks), key)
        else:
            kernel = _kernel(operator, hooks)
            hooks.library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        return hooks


def _kernel(operator: Operator, hooks: _Hooks) -> Function:
    redispatch, befores, afters = operator._handle.redispatch_boxed, hooks.before, hooks.after
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    takes_numbers = torch._C._should_allow_numbers_as_tensors(operator._schema.name[6:])

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for before in befores:
            args = before(args, kwargs)
        keys = keys & below
        if takes_numbers and not (isinstance(args[0], Tensor) and isinstance(args[1], Tensor)):
            result = _call_with_number(operator, keys, args, kwargs)
        else:
            try:
                result = redispatch(keys, *args, **kwargs)
            except IndexError:
                if hooks.rescue is None:
                    raise
                result = None
            if result is None and hooks.rescue:
                result = redispatch(keys, *hooks.rescue(args, kwargs), **kwargs)
        for after in afters:
            after(operator, args, result)
        return result

    return hide_from_compiler(kernel)


def _call_with_number(operator: Operator, keys: Any, args: Arguments, kwargs: Any) -> Any:
    """In `x / 2` the number arrives unwrapped, and redispatch would refuse it."""
    tensor = next((arg for arg in args[:2] if isinstance(arg, Tensor)), None)
    if tensor is not None and tensor.is_meta:  # a compiler is asking, and only for the dtype
        number = args[1] if tensor is args[0] else args[0]
        kind: Any = {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(number), number)
        stand_in = tensor.new_empty((), dtype=torch.result_type(tensor, kind))
        pair = (tensor, stand_in) if tensor is args[0] else (stand_in, tensor)
        return operator._handle.redispatch_boxed(keys, *pair, *args[2:], **kwargs)
    with torch._C._DisablePythonDispatcher():  # which would send it back to us
        return operator._op_dk(keys.highestPriorityTypeId(), *args, **kwargs)


def _composite_kernel(operator: Operator, hooks: _Hooks) -> Function:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        for before in hooks.before:
            args = before(args, kwargs)
        result = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        for after in hooks.after:
            after(operator, args, result)
        return result

    return hide_from_compiler(kernel)


def has_values(tensor: Any) -> bool:
    """Compilers trace with tensors that have none, and a CUDA graph's cannot be read."""
    if type(tensor) is not Tensor and (
        not isinstance(tensor, Tensor) or type(tensor).__module__.startswith("torch._subclasses")
    ):
        return False
    return tensor.is_cpu or not (
        tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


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
        """Modes form a stack, so one that the script has covered stays, and does nothing."""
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


# Autograd


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_builtin_gradient() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def newest_node_number() -> int:
    """The number of the node that autograd made for the operator now running."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def shape_of(node: Node) -> Sequence[int] | None:
    """Of the first tensor that the node's operator made."""
    metadata = getattr(node, "_input_metadata", None)
    return metadata[0].shape if metadata else None


def saved_by(node: Node, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors)


def local_values(gradient: Tensor) -> Tensor:
    """The dense values that this process holds of a sparse or sharded gradient."""
    if type(gradient) is Tensor and not gradient.is_sparse:
        return gradient
    if gradient.is_sparse:
        return gradient._values()
    return getattr(gradient, "_local_tensor", gradient)


def skips_bad_steps(optimizer: torch.optim.Optimizer) -> bool:
    """GradScaler calls a fused optimizer even for a step that it is to skip."""
    return getattr(optimizer, "found_inf", None) is not None


def autocast_state() -> list[tuple[str, torch.dtype]]:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        return [(kind, torch.get_autocast_dtype(kind)) for kind in enabled]
    state = [("cpu", torch.get_autocast_cpu_dtype())] * torch.is_autocast_cpu_enabled()
    return state + [("cuda", torch.get_autocast_gpu_dtype())] * torch.is_autocast_enabled()


def optimizer_hooks() -> Any:
    """The module with the public hook functions, which `torch.optim` hides."""
    module = sys.modules["torch.optim.optimizer"]
    _need(module, "register_optimizer_step_pre_hook")
    return module


# Modules


def wrap_module_calls(patches: Patches, make_wrapper: Callable[[Function], Function]) -> None:
    _need(nn.Module, "_call_impl", "_wrapped_call_impl")
    patches.wrap(nn.Module, "_call_impl", make_wrapper)


# Data loaders


class LoaderListener(Protocol):
    def pass_began(self, iterator: object, loader: Any) -> None: ...

    def index_drawn(self, iterator: object, draw: Callable[[], Any]) -> Any: ...

    def next_batch(self, iterator: object, fetch: Callable[[], Any]) -> Any: ...

    def loading(self, load: Callable[[], Any]) -> Any:
        """Runs the dataset's own code, in a worker or in the main process."""

    def describe_worker_failure(self, error: BaseException) -> object: ...

    def worker_failed(self, description: object) -> None: ...


def watch_loaders(patches: Patches, listener: LoaderListener) -> None:
    _need(dataloader, "_BaseDataLoaderIter")
    base = dataloader._BaseDataLoaderIter
    _need(base, "_next_index", "_reset")

    def beginning(original: Function) -> Function:
        def begin(self: object, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(self, loader, *args, **kwargs)
            listener.pass_began(self, loader)

        return begin

    def describing(original: Function) -> Function:
        def describe(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if (error := sys.exc_info()[1]) and torch.utils.data.get_worker_info():
                self.detsan_failure = listener.describe_worker_failure(error)

        return describe

    def announcing(original: Function) -> Function:
        def announce(self: Any) -> None:
            listener.worker_failed(getattr(self, "detsan_failure", None))
            original(self)

        return announce

    fetchers = torch.utils.data._utils.fetch
    for fetcher in (fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher):
        patches.wrap(fetcher, "fetch", lambda f: lambda *a: listener.loading(lambda: f(*a)))
    patches.wrap(base, "__init__", beginning)
    patches.wrap(base, "_reset", beginning)
    patches.wrap(base, "_next_index", lambda f: lambda it: listener.index_drawn(it, lambda: f(it)))
    patches.wrap(base, "__next__", lambda f: lambda it: listener.next_batch(it, lambda: f(it)))
    patches.wrap(torch._utils.ExceptionWrapper, "__init__", describing)
    patches.wrap(torch._utils.ExceptionWrapper, "reraise", announcing)


def task_being_sent(iterator: Any) -> int:
    """Workers' batches are numbered tasks. Without workers there is only ever task 0."""
    return int(getattr(iterator, "_send_idx", 0))


def task_is_finished(iterator: Any, task: int) -> bool:
    waiting = getattr(iterator, "_task_info", None)
    return waiting is None or (task < iterator._send_idx and task not in waiting)


# Collectives


def world_size() -> int:
    distributed = torch.distributed
    return (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


def collective_history(with_entries: bool) -> dict[str, Any]:
    """The flight recorders' dumps, joined. Without entries it gives only counters, cheaply."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dumps = [getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    if not any(dumps):
        raise Unavailable(f"torch {torch.__version__} has no flight recorder")
    history: dict[str, Any] = {"entries": [], "counters": []}
    for dump in filter(None, dumps):
        with suppress(RuntimeError):
            document = json.loads(dump(includeCollectives=with_entries, onlyActive=False))
            history["entries"] += document.get("entries", [])
            history["counters"].append(document.get("pg_status"))
    return history


def has_unfinished(counters: list[Any]) -> bool:
    groups = (group for recorder in counters for group in (recorder or {}).values())
    return any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"])
        for group in groups
    )


def job_name() -> str:
    """The same in all ranks of a job, and another for each job of a command and each restart."""
    names = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "SLURM_STEP_ID")
    return "-".join(["job", *(os.environ.get(name, "") for name in names)])


def group_members() -> dict[str, list[int]]:
    """The ranks of each process group that this rank is in, by the group's name."""
    world = torch.distributed.distributed_c10d._world
    ranks = dict(world.pg_group_ranks)
    return {
        name: list(ranks[group]) for group, name in list(world.pg_names.items()) if group in ranks
    }


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Code that asks is told that there are no other ranks, and so leaves out its collectives."""
    with Patches() as patches:
        if torch.distributed.is_available():
            patches.set(torch.distributed, "is_initialized", lambda: False)
        yield
