"""Recognizing the trained model in evaluation, where it may be a copy or lie in a wrapper."""

import numpy as np
from torch import nn
from torch.nn.parameter import is_lazy

from detsan.detection.adapters import adapter_for
from detsan.detection.adapters.parts import library_of
from detsan.detection.adapters.torchvision import TorchvisionAdapter, resize_factors
from detsan.detection.targets.objects import Floats
from detsan.sanitizer import internals

Kind = tuple[type, tuple[tuple[int, ...], ...]]  # a class, and shapes of weights

_PADDED_TO = (1, 16, 32, 64)


def unwrapped(module: nn.Module) -> nn.Module:
    module = internals.uncompiled(module)
    return module.module if isinstance(module, nn.DataParallel) else module


def core_of(module: nn.Module) -> nn.Module:
    """The innermost part that has all the weights. A wrapper may prepare the images for it."""
    while not _has_weights(module, recurse=False):
        parts = [part for part in module.children() if _has_weights(part, recurse=True)]
        if len(parts) != 1 or isinstance(parts[0], nn.ModuleList | nn.ModuleDict):
            break
        module = parts[0]
    return module


def _has_weights(module: nn.Module, recurse: bool) -> bool:
    return any(True for _ in nn.Module.parameters(module, recurse))  # a model may override this


def kind_of(module: nn.Module) -> Kind:
    """What a model shares with its copies, such as averaged weights or a loaded checkpoint."""
    kind: type = type(module)
    shapes = [
        tuple(weight.shape)
        for weight in nn.Module.parameters(module)
        if not is_lazy(weight) and weight.ndim > 1
    ]
    # Fusing layers changes a model's weights. But the class says nothing of torch's own modules.
    return kind, tuple(shapes if library_of(kind, "forward") == "torch" else shapes[:1])


def first_convolution(module: nn.Module) -> nn.Module | None:
    return next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)


def working_sizes(
    module: nn.Module, sizes_hw: list[tuple[int, ...]], convolved_hw: tuple[int, ...] | None
) -> list[Floats | None]:
    """Each image's size once the model has resized it, if that is known.

    `convolved_hw` is the size that the model's first convolution got.
    """
    sizes = np.array(sizes_hw, float)
    if isinstance(adapter_for(module), TorchvisionAdapter):
        if not hasattr(module.transform, "fixed_size"):
            return [None] * len(sizes)
        return list(sizes * resize_factors(module, sizes)[-1][:, ::-1])
    padded = (tuple(np.ceil(sizes.max(0) / step) * step) for step in _PADDED_TO)
    return list(sizes) if convolved_hw is None or convolved_hw in padded else [None] * len(sizes)
