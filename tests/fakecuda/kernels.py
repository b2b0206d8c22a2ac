"""Giving values to CUDA kernels whose launches do nothing.

Each kernel is wrapped. Its real host code runs, with its own checks, allocations, launches and
waits, and the CPU kernel supplies the values. Where the CPU kernel refuses values that the host
code accepted, the device asserts.
"""

import re
import sys
import threading
import warnings

import torch
import torchvision  # noqa: F401  (it registers the operators that are wrapped here)

from fakecuda import host, runtime

_NO_KERNEL = re.compile(  # these launch nothing, and are not wrapped
    r"aten::(empty|resize_$|set_|view|as_strided|unfold$|_reshape_alias|record_stream|is_set_to"
    r"|_local_scalar_dense|is_pinned|_pin_memory|_efficientzerotensor|_nested|_assert_async)"
)
_SIZED_BY_VALUES = re.compile(  # their host code would read a count that no kernel wrote
    r"aten::(nonzero|_unique|unique|bincount|histc|equal)|torchvision::nms"
)
# Its host code puts a Python number on the device, which torch cannot pass to a Python kernel.
_WRAPS_NUMBER = ("aten::pow.Scalar", "aten::pow.Scalar_out")
_COMPOSITES = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

_thread = threading.local()
_libraries = {}  # a registration lasts as long as its library


class Kernel:
    """The replacement for one operator's CUDA kernel."""

    def __init__(self, operator, name):
        self.operator, self.name = operator, name
        self.real = torch.library.get_kernel(operator, "CUDA")
        declared = list(enumerate(operator._schema.arguments))
        self.written = [(n, a.name) for n, a in declared if a.alias_info and a.alias_info.is_write]
        self.tensors = [n for n, a in declared if isinstance(a.type, torch.TensorType)]
        self.is_sized = _SIZED_BY_VALUES.match(name)
        self.skips_host_code = (
            self.is_sized or name in _WRAPS_NUMBER or host.NEEDS_LIBRARY.match(name)
        )

    def __call__(self, *args, **kwargs):
        depth, before = getattr(_thread, "depth", 0), runtime.total("launches")
        _thread.depth = depth + 1
        runtime.shim.fake_expect(1)
        try:
            with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
                return self._run(args, kwargs)
        finally:
            runtime.shim.fake_expect(-1)
            _thread.depth = depth
            if not depth:
                runtime.launches[runtime.caller()] += runtime.total("launches") - before

    def _run(self, args, kwargs):
        given = list(host.tensors_in([*args, *kwargs.values()]))
        device = next((t.device for t in given if t.is_cuda), torch.device("cuda", 0))
        args = [host.as_tensor(a, given[0]) if n in self.tensors else a for n, a in enumerate(args)]
        cpu_args, cpu_kwargs, writes = self._on_cpu(args, kwargs)
        values = refusal = result = None
        try:
            values = host.compute(self.operator, self.name, cpu_args, cpu_kwargs, device)
        except (RuntimeError, IndexError) as error:
            refusal = error
        if self.skips_host_code:
            self._launch_once(given, device, refusal)
        else:
            result = self.real.call_boxed(_CUDA, *args, **kwargs)
        if refusal:
            self._assert(refusal, result)
            return result
        for target, new in writes:
            host.view(target if target.shape == new.shape else target.resize_(new.shape)).copy_(new)
        returns = self.operator._schema.returns
        if self.written and all(each.alias_info for each in returns):
            targets = [target for target, _ in writes][: len(returns)]
            return targets[0] if len(targets) == 1 else tuple(targets) or None
        return host.fill(result, values, device)

    def _on_cpu(self, args, kwargs):
        """The CPU kernel's arguments, and (tensor, its CPU copy) for each that is written to.

        The copies keep the real host code, which may clear its outputs, from changing the values.
        """
        cpu_args = host.map_tensors(host.view, args)
        cpu_kwargs = {key: host.map_tensors(host.view, value) for key, value in kwargs.items()}
        writes = []
        for n, key in self.written:
            own, cpu, at = (args, cpu_args, n) if n < len(args) else (kwargs, cpu_kwargs, key)
            cpu[at] = host.map_tensors(torch.Tensor.clone, cpu[at])
            writes += zip(host.tensors_in(own[at]), host.tensors_in(cpu[at]), strict=True)
        return cpu_args, cpu_kwargs, writes

    def _launch_once(self, given, device, refusal):
        """Stand in for host code that cannot run."""
        if len({t.device for t in given if t.dim() or t.is_cuda}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self.name}")
        if refusal:
            raise refusal
        runtime.shim.cudaLaunchKernel(None)
        if self.is_sized:
            torch.cuda.current_stream(device).synchronize()

    def _assert(self, refusal, result):
        if isinstance(refusal, NotImplementedError):
            raise NotImplementedError(f"fakecuda cannot compute {self.name}") from refusal
        runtime.asserts.append(f"{self.name}: {str(refusal).splitlines()[0]}")
        print(f"fakecuda: device-side assert in {runtime.asserts[-1]}", file=sys.stderr)
        runtime.device_assert()
        for output in host.tensors_in(None if self.written else result):
            host.view(output).zero_()


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are overridden
        for space in ("aten", "torchvision"):
            _libraries[space] = torch.library.Library(space, "IMPL")
        for name in filter(_launches_kernels, torch._C._dispatch_get_all_op_names()):
            space, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            operator = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")
            _libraries[space].impl(operator, Kernel(operator, name).__call__, "CUDA")
    torch.backends.cudnn.enabled = False
    # The fused attention kernels have no CPU counterpart.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # DataParallel would ask NCCL, which moves no data here.
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.nn.parallel.comm.broadcast_coalesced = _broadcast


def _launches_kernels(name):
    if name.partition("::")[0] not in _libraries or _NO_KERNEL.match(name):
        return False
    return name in _COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")


def _broadcast(tensors, devices, buffer_size=0):
    return [[t if t.get_device() == d else t.to(d) for t in tensors] for d in devices]
