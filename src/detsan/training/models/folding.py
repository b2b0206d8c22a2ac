"""Folding a frozen BatchNorm into the convolution before it.

A frozen norm is a fixed scale and shift. Scaling the kernel instead of the feature maps gives the
same outputs and gradients, and saves two passes over the maps in forward and in backward. The fold
is recomputed in each call, so the state dict keeps the unfolded weights and their usual keys.
"""

from itertools import pairwise

from timm.layers.conv_bn_act import ConvNormAct
from timm.layers.norm_act import FrozenBatchNormAct2d
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

# In these modules, a convolution that is followed by a norm feeds only that norm.
_CHAINS = (nn.Sequential, FeatureListNet, ConvNormAct, BasicBlock, Bottleneck)


class FoldedNorm(nn.Module):
    """Holds a frozen norm's buffers, and applies only its dropout and activation."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, frozen: FrozenBatchNorm2d | FrozenBatchNormAct2d) -> None:
        super().__init__()
        for name, buffer in frozen.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.eps: float = frozen.eps
        self.drop: nn.Module = getattr(frozen, "drop", nn.Identity())
        self.act: nn.Module = getattr(frozen, "act", nn.Identity())

    def forward(self, maps: Tensor) -> Tensor:
        activated: Tensor = self.act(self.drop(maps))
        return activated


class FoldedConv(nn.Conv2d):
    """Computes `conv` followed by `norm` in one convolution, from the same parameters."""

    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        super().__init__(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,  # type: ignore[arg-type]
            conv.stride,  # type: ignore[arg-type]
            conv.padding,  # type: ignore[arg-type]
            conv.dilation,  # type: ignore[arg-type]
            conv.groups,
            padding_mode=conv.padding_mode,
            device="meta",
        )
        self.weight, self.bias = conv.weight, conv.bias
        self._norm = (norm,)  # as a child, it would be in the state dict twice

    def forward(self, maps: Tensor) -> Tensor:
        (norm,) = self._norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        kernel = self.weight * scale[:, None, None, None]
        normalized: Tensor = self._conv_forward(maps, kernel, norm.bias - mean * scale)
        return normalized


def fold_frozen_norms(network: nn.Module) -> None:
    """Fold each convolution and frozen norm in place, but only where this is known to be safe."""
    for chain in [module for module in network.modules() if type(module) in _CHAINS]:
        outputs = getattr(chain, "return_layers", ())
        for (conv_name, conv), (norm_name, norm) in pairwise(list(chain.named_children())):
            frozen = isinstance(norm, FrozenBatchNorm2d | FrozenBatchNormAct2d)
            if frozen and type(conv) is nn.Conv2d and conv_name not in outputs:
                folded = FoldedNorm(norm)
                chain.add_module(conv_name, FoldedConv(conv, folded))
                chain.add_module(norm_name, folded)
