"""The place where a value stopped being finite."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from detsan.sanitizer import internals
from detsan.sanitizer.internals import Arguments, Operator
from detsan.sanitizer.recording.stacks import Stack
from detsan.sanitizer.recording.trees import map_tensors, tensors_in

_GROWING = set("exp expm1 mul add sum mean convolution addmm mm bmm baddbmm mse_loss".split())
_NEEDING_SIZE = {"log", "log2", "log10", "sqrt", "rsqrt", "div", "reciprocal"}
_HUGE = 1e9  # more than the area of any box
_MAX_FILL_VALUES = 8


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_meta:
        return True
    return bool(internals.local_values(tensor).isfinite().all())


def is_huge(tensor: Tensor) -> bool:
    """Whether it has many different huge values. A mask fills in a few on purpose."""
    values = internals.local_values(tensor.detach())
    if values.layout != torch.strided or values.is_meta:
        return False
    return len(values[values.abs() > _HUGE].unique()) > _MAX_FILL_VALUES


@dataclass(eq=False)
class Origin:
    result: Tensor  # the first tensor to hold it
    operator: Operator | None = None  # None if it was there before we looked
    args: Arguments = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    stack: Stack = field(default_factory=list)  # of the forward pass, for a gradient too
    gradient_of: str | None = None  # the forward operator, if it arose in the backward pass
    is_foreign: bool = False  # neither an operator made it, nor was it among the call's inputs
    of_weights: bool = False  # its arguments were computed from the weights
    follows_huge_activations: bool = False  # earlier in the same step

    @property
    def name(self) -> str:
        own = internals.operator_name(self.operator).partition("::")[2].partition(".")[0]
        return self.gradient_of or own.strip("_").replace("to_copy", "a cast")

    @property
    def value(self) -> str:
        return "NaN" if internals.local_values(self.result).isnan().any() else "infinity"

    @property
    def is_deliberate(self) -> bool:
        """As in masked_fill(mask, -inf): the code spells the value out."""
        spelled = (value for value in (*self.args, *self.kwargs.values()) if type(value) is float)
        return not all(map(math.isfinite, spelled))

    @property
    def is_empty_mean(self) -> bool:
        if self.operator is not None and self.name.startswith("nll_loss"):
            return self.gradient_of is None and self.value == "NaN"  # every target is ignored
        first = next(tensors_in(self.args), None)
        return first is not None and not first.numel() and self.gradient_of is None

    @property
    def is_overflow(self) -> bool:
        """Too large a result, as opposed to a pole or an argument outside the domain."""
        is_power = self.name == "pow" and all(abs(value) > 1 for value in self._inputs_there())
        return (
            (is_power or self.name in _GROWING)
            and self.gradient_of is None
            and not self.is_deliberate
        )

    @property
    def is_from_large_weights(self) -> bool:
        """Attention, norms and gradients overflow too, but only the activations show that."""
        if self.is_overflow and self.of_weights:
            return True
        is_fused = self.operator is not None and torch.Tag.pointwise not in self.operator.tags
        return is_fused and self.follows_huge_activations

    @property
    def meets_zero(self) -> bool:
        """As a logarithm, a root or a division does that gets 0 or less."""
        return self.name in _NEEDING_SIZE and any(value <= 0 for value in self._inputs_there())

    def overflows_half(self) -> bool:
        """Whether this very operator would have given finite values in float32."""
        if self.operator is None or self.result.dtype != torch.float16 or self.is_deliberate:
            return False
        if self.name == "a cast":  # its arguments are finite
            return True
        args, kwargs = map_tensors(_widened, (self.args, self.kwargs))
        kwargs = {k: torch.float32 if v is torch.float16 else v for k, v in kwargs.items()}
        try:
            with torch.no_grad(), torch.autocast(self.result.device.type, enabled=False):
                return all(map(is_finite, tensors_in(self.operator(*args, **kwargs))))
        except RuntimeError:
            return False

    def describe(self) -> str:
        if self.gradient_of:
            return f"the gradient of {self.name} is {self.value}"
        given = " and ".join(f"{value:.6g}" for value in self._inputs_there())
        return f"{self.name} makes {self.value} from {given or 'finite values'}"

    def _inputs_there(self) -> list[float]:
        """What an elementwise operator got at the first place where its result is not finite."""
        if self.operator is None or torch.Tag.pointwise not in self.operator.tags:
            return []
        place = tuple((~self.result.isfinite()).nonzero()[0].tolist())
        return [
            value.expand_as(self.result)[place].item() if isinstance(value, Tensor) else value
            for value in self.args
            if isinstance(value, Tensor | int | float)
        ]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor.clone()
