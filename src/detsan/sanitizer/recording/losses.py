"""Finding the losses in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from detsan.detection.arrays import plain
from detsan.sanitizer.recording.user_names import suggests_loss

Key = str | int | None  # in the model's dict or tuple; None for a loss that it returns alone


def by_key(output: Any) -> Mapping[Any, Any]:
    """The part of the output that may hold losses, as a mapping that runs no code of the user's."""
    if isinstance(output, list | tuple) and output:
        if isinstance(output[0], Tensor):
            return dict(enumerate(output))
        output = output[0] if isinstance(output, tuple) else None  # losses, and then detections
    output = plain(output)
    return output if isinstance(output, Mapping) else {None: output}


def is_loss_key(key: Key) -> bool:
    """Whether the key may name a loss. A dict may hold metrics too."""
    return not isinstance(key, str) or suggests_loss(key)


def is_term(value: Any) -> bool:
    """Whether it is a single number that a backward pass could start from."""
    return isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1


def losses_in(output: Any) -> list[Tensor]:
    """The losses in a model's output: float scalars, chosen by their position or their name."""
    values = (value for key, value in by_key(output).items() if is_loss_key(key))
    return [v for v in values if isinstance(v, Tensor) and v.dim() == 0 and v.is_floating_point()]
