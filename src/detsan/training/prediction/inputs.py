"""Bringing each form of an image to the pixels that training would have read from its file."""

import os

import numpy as np
from PIL import Image
from torch import Tensor

from detsan.datasets.images.arrays import Values
from detsan.datasets.pixels import Pixels
from detsan.errors import DetsanError
from detsan.training.prediction.arrays import as_in_training, overshoots
from detsan.training.prediction.model import LoadedModel
from detsan.training.prediction.tensors import tensor_values

_UNNAMED = "image"
_CLIPPED = (
    "some of its values are outside 0 to 1 or 0 to 255, and are clipped. "
    "If it is normalized, leave that out: the model does it itself"
)


def read_input(image: object, model: LoadedModel) -> tuple[str, Pixels]:
    """Return a name for remarks, and (H, W, 3) bytes. Say what is left out or stretched."""
    conversion = model.conversion
    if isinstance(image, str | os.PathLike):
        name = os.fspath(image)
        pixels = conversion.read(name)
        for part in conversion.unread(name):
            model.say_once(name, part)
        return name, pixels
    if isinstance(image, Image.Image) and image.mode not in ("I", "F"):
        return _UNNAMED, conversion.convert(image)
    if isinstance(image, Tensor):
        values = tensor_values(image, model.deep_images)
        pixels = conversion.convert_stored(values)
    elif isinstance(image, np.ndarray | Image.Image):
        values = as_in_training(given := np.asarray(image), model.deep_images)
        pixels = conversion.convert(values)
        if values.dtype != given.dtype and overshoots(given):
            model.say_once(_UNNAMED, _CLIPPED)
    else:
        raise DetsanError(
            "an image must be a NumPy array, a tensor, a PIL image or a path, "
            f"not {type(image).__name__}"
        )
    _remark_on(values, values.size // pixels[..., 0].size, model)
    return _UNNAMED, pixels


def _remark_on(values: Values, channel_count: int, model: LoadedModel) -> None:
    if model.deep_images is False and values.dtype.kind in "uif" and values.dtype != np.uint8:
        model.say_once(
            _UNNAMED,
            "its values are not from 0 to 255 or from 0 to 1, so they are stretched to fit. "
            "The model was trained on 8-bit images: pass those, and do not normalize them",
        )
    if model.conversion.channels:
        return
    if channel_count > 3:
        model.say_once(_UNNAMED, f"only channels 0, 1 and 2 of {channel_count} are read")
    elif channel_count == 2 and model.deep_images is False:
        model.say_once(
            _UNNAMED, "its two channels are read as red and green. If one is alpha, pass channels=0"
        )
