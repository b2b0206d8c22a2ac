"""Running an operator's CPU kernel on the memory of simulated CUDA tensors."""

import re
from functools import cache

import torch
from torch import Tensor

NEEDS_LIBRARY = re.compile(  # their host code needs cuBLAS, cuDNN or NVRTC
    r"aten::(convolution|mm|addmm|bmm|baddbmm|addmv|dot|vdot|prod|cumprod|erfinv|_addmm_activation"
    r"|linalg_(?!vector_norm)|_linalg|_fft|special_)|torchvision::_?deform"
)
_HALVES = (torch.float16, torch.bfloat16)


def view(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def map_tensors(change, value):
    """Apply `change` to each tensor, and drop generators, which no CPU kernel would accept."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return None if isinstance(value, torch.Generator) else value


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def as_tensor(value, other):
    """Wrap a Python number, which is how the 2 of `x / 2` reaches a Python kernel."""
    if not isinstance(value, int | float):
        return value
    dtype = torch.result_type(other, value)
    dtype = torch.float32 if dtype in _HALVES and other.dim() else dtype
    exact = torch.float64 if isinstance(value, float) else None
    return torch.tensor(value, device="cpu", dtype=exact).to(dtype)


def fill(outputs, values, device):
    """Copy CPU values into a kernel's outputs, and allocate any outputs that are missing."""
    if isinstance(values, list | tuple):
        pairs = zip(outputs or [None] * len(values), values, strict=True)
        return type(values)(fill(output, value, device) for output, value in pairs)
    if not isinstance(values, Tensor):
        return values
    if outputs is None or outputs.shape != values.shape:
        outputs = torch.empty_like(values, device=device)
    view(outputs).copy_(values)
    return outputs


def compute(operator, name, args, kwargs, device):
    """The operator's result on CPU arguments. Random ones follow the generator of `device`."""
    key = _cpu_key(name)
    if name in ("aten::_softmax", "aten::_log_softmax") and args[2]:  # only CUDA has half_to_float
        args = [args[0].float(), args[1], False]
    if name.endswith("softmax_backward_data"):
        args = [*args[:3], args[0].dtype]
    if NEEDS_LIBRARY.match(name) and args[0].dtype in _HALVES and not kwargs:  # slow on most CPUs
        values = operator._op_dk(key, *map_tensors(Tensor.float, args))
        return map_tensors(lambda tensor: tensor.to(args[0].dtype), values)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator._op_dk(key, *args, **kwargs)
    generator, state = torch.cuda.default_generators[device.index], torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
    try:
        return operator._op_dk(key, *args, **kwargs)
    finally:
        torch.set_rng_state(state)


@cache
def _cpu_key(name):
    for key in ("CPU", "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            return getattr(torch._C.DispatchKey, key)
    raise NotImplementedError(name)
