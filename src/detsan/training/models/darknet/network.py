"""The network that a .cfg describes, and its .weights file.

An invalid section gives a finding on its line. A .weights file has a header, and then each
convolution's float32 values, in the order of the .cfg.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from detsan.datasets.text import read_bytes
from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.findings import Location
from detsan.training.models.darknet.cfg import DarknetFileError, Section
from detsan.training.models.yolo.head import Scale, init_objectness_bias

# A .cfg does not hold BatchNorm's eps, and its two readers disagree.
DARKNET_NORM_EPS = 1e-5
OPENCV_NORM_EPS = 1e-6

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "leaky": lambda: nn.LeakyReLU(0.1, inplace=True),
    "linear": nn.Identity,
    "relu": nn.ReLU,
    "mish": nn.Mish,
    "logistic": nn.Sigmoid,
}
# Keys that later Darknet forks added. Only these values, which have no effect, are supported.
_NEUTRAL = {"groups": 1, "dilation": 1, "scale_x_y": 1, "new_coords": 0, "antialiasing": 0}

_VERSION = (0, 2, 0)
# The last field counts the images seen. At 0, Darknet fine-tunes from its first step.
SAVED_HEADER = struct.pack("<3iq", *_VERSION, 0)
_PARTIAL_NAME = re.compile(r"\.conv\.(\d+)(\.weights)?$")
_REMEDY = (
    "Use the .cfg that the file was trained with, or download the file again. To start from "
    "weights for other classes, name a copy like yolov3.conv.81: then only 81 layers are read."
)


@dataclass(frozen=True)
class _LayerInfo:
    inputs: tuple[int, ...]  # layer numbers; -1 is the image
    channels: int
    stride: float


class DarknetNetwork(nn.Module):
    """Takes (B, 3, H, W) from 0 to 1, and returns the raw input map of each [yolo] layer."""

    def __init__(self, sections: list[Section], norm_eps: float) -> None:
        super().__init__()
        self._norm_eps = norm_eps
        net, *self.sections = sections
        if net.count("channels", 3) != 3:
            raise net.fault("channels", "detsan loads images as RGB, so channels must be 3")
        self.layers = nn.ModuleList()
        self.scales: list[Scale] = []
        self._info = {-1: _LayerInfo((), 3, 1)}
        for number, section in enumerate(self.sections):
            self._add(number, section)
        self._outputs = [n for n, section in enumerate(self.sections) if section.kind == "yolo"]
        if not self._outputs:
            raise self.sections[-1].fault(None, "the network has no [yolo] layer")
        self.class_count = self.sections[self._outputs[0]].count("classes")
        self._check_outputs()
        self.coarsest_stride = math.ceil(max(info.stride for info in self._info.values()))
        self._reused = {n for at, info in self._info.items() for n in info.inputs if n != at - 1}

    def forward(self, images: Tensor) -> list[Tensor]:
        values = images.contiguous(memory_format=torch.channels_last)
        kept = {-1: values}
        for number, layer in enumerate(self.layers):
            inputs = self._info[number].inputs
            values = layer(*(values if n == number - 1 else kept[n] for n in inputs))
            if number in self._reused or number in self._outputs:
                kept[number] = values
        return [kept[number] for number in self._outputs]

    def _add(self, number: int, section: Section) -> None:
        builders = {
            "convolutional": self._convolution,
            "maxpool": self._pool,
            "upsample": self._upsample,
            "route": self._route,
            "shortcut": self._shortcut,
            "yolo": self._yolo,
        }
        if section.kind not in builders:
            known = ", ".join(builders)
            raise section.fault(
                None, f"[{section.kind}] is not a YOLOv3 layer; supported are {known}"
            )
        for key, neutral in _NEUTRAL.items():
            if section.number(key, float, float(neutral)) != neutral:
                raise section.fault(key, f"{key}={section.values[key]} is not part of YOLOv3")
        layer, self._info[number] = builders[section.kind](number, section)
        self.layers.append(layer)

    def _convolution(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        before = self._info[number - 1]
        filters, size, stride = (section.count(key, 1) for key in ("filters", "size", "stride"))
        padding = size // 2 if section.number("pad", int, 0) else section.number("padding", int, 0)
        if 2 * padding != size - 1:
            raise section.fault("pad", "the convolution needs 'same' padding: set pad=1")
        normalized = bool(section.number("batch_normalize", int, 0))
        layer = nn.Sequential(
            nn.Conv2d(before.channels, filters, size, stride, padding, bias=not normalized),
            nn.BatchNorm2d(filters, self._norm_eps) if normalized else nn.Identity(),
            _activation(section, "logistic"),
        )
        return layer, _LayerInfo((number - 1,), filters, before.stride * stride)

    def _pool(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        before, stride = self._info[number - 1], section.count("stride", 1)
        info = _LayerInfo((number - 1,), before.channels, before.stride * stride)
        return _MaxPool(section.count("size", stride), stride), info

    def _upsample(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        before, factor = self._info[number - 1], section.count("stride", 2)
        info = _LayerInfo((number - 1,), before.channels, before.stride / factor)
        return nn.Upsample(scale_factor=factor), info

    def _route(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        inputs = self._earlier(number, section, "layers")
        infos = [self._info[n] for n in inputs]
        if len({info.stride for info in infos}) != 1:
            strides = " and ".join(f"{info.stride:g}" for info in infos)
            raise section.fault("layers", f"the route joins layers of strides {strides}")
        return _Route(), _LayerInfo(inputs, sum(info.channels for info in infos), infos[0].stride)

    def _shortcut(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        before = self._info[number - 1]
        inputs = (number - 1, *self._earlier(number, section, "from"))
        if len({(self._info[n].channels, self._info[n].stride) for n in inputs}) != 1:
            raise section.fault("from", "the shortcut adds layers of different shapes")
        info = _LayerInfo(inputs, before.channels, before.stride)
        return _Shortcut(_activation(section, "linear")), info

    def _yolo(self, number: int, section: Section) -> tuple[nn.Module, _LayerInfo]:
        sides = section.numbers("anchors", float)
        if len(sides) % 2 or not all(0 < side < math.inf for side in sides) or not sides:
            raise section.fault("anchors", "anchors must be pairs of a width and a height, above 0")
        anchors = list(zip(sides[::2], sides[1::2], strict=True))
        mask = section.numbers("mask", int) if "mask" in section.values else range(len(anchors))
        if not mask or not set(mask) <= set(range(len(anchors))):
            raise section.fault("mask", f"mask must choose from anchors 0 to {len(anchors) - 1}")
        before = self._info[number - 1]
        if before.stride < 1 or number == 0:
            raise section.fault(None, "a [yolo] layer must follow a convolution on a coarser grid")
        self.scales.append(Scale(int(before.stride), tuple(anchors[n] for n in mask)))
        return nn.Identity(), _LayerInfo((number - 1,), before.channels, before.stride)

    def _earlier(self, number: int, section: Section, key: str) -> tuple[int, ...]:
        inputs = tuple(n + number if n < 0 else n for n in section.numbers(key, int))
        if not inputs or not all(0 <= n < number for n in inputs):
            raise section.fault(key, f"{key} must name layers before this one, which is {number}")
        return inputs

    def _check_outputs(self) -> None:
        """Check `classes` and `filters` of all heads, since one mistake is often in all of them."""
        faults = []
        for number, scale in zip(self._outputs, self.scales, strict=True):
            head, before = self.sections[number], self.sections[number - 1]
            classes, filters = head.count("classes"), self._info[number].channels
            expected = len(scale.anchors) * (5 + classes)
            if classes != self.class_count:
                message = (
                    f"classes={classes} here, but {self.class_count} in the first [yolo] layer"
                )
                faults.append(
                    head.fault("classes", message, "Set the same classes in each [yolo].")
                )
            elif filters != expected:
                line, anchors = head.location("classes").line, len(scale.anchors)
                message = f"filters={filters}, but classes={classes} on line {line}"
                remedy = f"Set filters={expected}: {anchors} anchors x (5 + {classes} classes)."
                faults.append(before.fault("filters", f"{message} needs {expected}", remedy))
            elif isinstance(layer := self.layers[number - 1], nn.Sequential):
                init_objectness_bias(layer[0], len(scale.anchors))
        if faults:
            raise DarknetFileError(*(finding for fault in faults for finding in fault.findings))


def _activation(section: Section, default: str) -> nn.Module:
    name = section.values.get("activation", default)
    if name not in _ACTIVATIONS:
        raise section.fault("activation", f"activation must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]()


class _MaxPool(nn.Module):
    """Max pooling with Darknet's padding: size - 1 in total, any odd cell right and below."""

    def __init__(self, size: int, stride: int) -> None:
        super().__init__()
        self._size, self._stride = size, stride

    def forward(self, values: Tensor) -> Tensor:
        if self._size != self._stride:
            values = F.pad(values, [(self._size - 1) // 2, self._size // 2] * 2, mode="replicate")
        return F.max_pool2d(values, self._size, self._stride)


class _Route(nn.Module):
    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class _Shortcut(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        activated: Tensor = self.activation(sum(others, first))
        return activated


def load_weights(network: DarknetNetwork, path: Path) -> int:
    """Load a .weights file, and return the number of layers that it filled.

    A file that ends between two layers is read as a backbone. If the file does not fit, the network
    is unchanged.
    """
    values = _read_values(path)
    named = _PARTIAL_NAME.search(path.name)
    max_layers = int(named[1]) if named else len(network.layers)
    filled: list[tuple[Tensor, slice]] = []
    used = layers = 0
    for number, tensors in _convolutions(network):
        if number >= max_layers or (used == len(values) and filled):
            break
        for tensor in tensors:
            filled.append((tensor, slice(used, used := used + tensor.numel())))
        layers = number + 1
        if used > len(values):
            message = f"{path.name} ends inside this layer, {used - len(values):,} values short"
            raise _wrong_length(network.sections[number], path, message)
    if used < len(values) and not named:
        message = f"{path.name} has {len(values) - used:,} values left over after this last layer"
        raise _wrong_length(network.sections[layers - 1], path, message)
    if not np.isfinite(values[:used]).all():
        raise DetsanError(f"{path} holds NaN or infinity: its training had diverged")
    with torch.no_grad():
        for tensor, part in filled:
            tensor.copy_(torch.tensor(values[part]).view(tensor.shape))
    return layers


def save_weights(network: DarknetNetwork, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(SAVED_HEADER)
        for _, tensors in _convolutions(network):
            for tensor in tensors:
                file.write(tensor.detach().cpu().numpy().astype("<f4").tobytes())


def _read_values(path: Path) -> NDArray[np.float32]:
    data = read_bytes(path)
    major, minor = struct.unpack_from("<2i", data.ljust(8, b"\xff"))
    if not (0 <= major < 10 and 0 <= minor < 1000) or len(data) < 20:
        raise DetsanError(f"{path} is not a Darknet weights file")
    start = 20 if 10 * major + minor >= 2 else 16  # the count of images seen grew to 64 bits
    return np.frombuffer(data, "<f4", (len(data) - start) // 4, start)


def _convolutions(network: DarknetNetwork) -> Iterator[tuple[int, list[Tensor]]]:
    for number, layer in enumerate(network.layers):
        if isinstance(layer, nn.Sequential):
            convolution, norm = layer[0], layer[1]
            names = ("bias", "weight", "running_mean", "running_var")
            is_normalized = isinstance(norm, nn.BatchNorm2d)
            first = [getattr(norm, name) for name in names] if is_normalized else [convolution.bias]
            yield number, [*first, convolution.weight]  # type: ignore[list-item]


def _wrong_length(section: Section, path: Path, message: str) -> DarknetFileError:
    (finding,) = section.fault(None, message, _REMEDY).findings
    return DarknetFileError(replace(finding, origin=Location(str(path))))
