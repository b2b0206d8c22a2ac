"""Reading an image from a tensor, which may be in a layout or a range that another model wanted."""

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from detsan.datasets.images.arrays import Values
from detsan.errors import DetsanError
from detsan.training.prediction.arrays import as_in_training, overshoots

_MAX_COLORS = 4  # RGBA


def tensor_values(image: Tensor, deep_images: bool | None) -> Values:
    """Return the (H, W, C) values of one image, as bytes if they are those of an 8-bit image.

    `deep_images` is as in `RunSettings`. Floats that may not be what the model saw in training
    raise `DetsanError`.
    """
    _require_image(image)
    image = _channels_last(image.detach().as_subclass(Tensor)).cpu()
    if not image.is_floating_point():
        return as_in_training(image.numpy(), deep_images)
    if image.dtype == torch.bfloat16 and deep_images is not False:
        raise DetsanError(
            "bfloat16 keeps only 8 bits, and this run may need more: pass integers or float32"
        )
    # NumPy has no bfloat16.
    values = (image if image.dtype == torch.float64 else image.float()).numpy()
    if deep_images is not False and (exact := _exact_bytes(image)) is not None:
        return exact
    if deep_images:
        return values  # each channel is stretched, which also undoes a normalization
    photo = as_in_training(values, deep_images)
    if photo.dtype != np.uint8 or overshoots(values):
        raise DetsanError(_why_refused(values, deep_images))
    return photo


def _require_image(image: Tensor) -> None:
    if isinstance(image, tv_tensors.BoundingBoxes | tv_tensors.Mask):
        raise DetsanError(f"pass only the image, and not its {type(image).__name__}")
    if image.is_meta or image.is_nested or image.is_quantized or image.layout != torch.strided:
        raise DetsanError("an image cannot be a meta, nested, quantized or sparse tensor")
    if image.ndim not in (2, 3) or not image.numel() or image.is_complex():
        raise DetsanError(
            "a tensor must hold real numbers, and be (C, H, W), (H, W), or one (N, C, H, W) batch "
            f"that is not inside a list. This one is {image.dtype} with shape {tuple(image.shape)}"
        )


def _channels_last(image: Tensor) -> Tensor:
    if image.ndim == 2:
        return image[..., None]
    first, middle, last = image.shape
    if first <= _MAX_COLORS or first < min(middle, last):
        return image.permute(1, 2, 0)
    if last <= _MAX_COLORS:
        return image
    raise DetsanError(
        f"cannot tell which axis of a tensor with shape {tuple(image.shape)} holds the channels: "
        "pass (C, H, W), with fewer channels than rows and columns"
    )


def _exact_bytes(image: Tensor) -> Values | None:
    """Return the bytes that were divided by 255 to give these floats, if there are any."""
    scaled = image.float() * 255
    rounded = scaled.round().clamp(0, 255)
    tolerance = max(torch.finfo(image.dtype).eps, 1e-6)
    return rounded.byte().numpy() if scaled.allclose(rounded, tolerance, atol=0) else None


def _why_refused(values: Values, deep_images: bool | None) -> str:
    if not np.isfinite(values).all():
        return "the tensor holds NaN or infinity, so it is not an image that this model can read"
    found = f"the tensor's values go from {values.min():.3g} to {values.max():.3g}"
    if deep_images is None:
        return (
            f"{found}, and the run does not say whether such floats are a photo or must be "
            "stretched. Pass a photo as uint8, and an image of more than 8 bits as a NumPy array"
        )
    return (
        f"{found}, but the model was trained on 8-bit images. Pass uint8, or floats from 0 to 1, "
        "and leave out Normalize, which the model does itself. After a bicubic resize, clamp them"
    )
