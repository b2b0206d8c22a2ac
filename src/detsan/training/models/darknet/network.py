"""Building the network that a .cfg describes. An invalid section gives a finding on its line."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detsan.training.models.darknet.cfg import DarknetFileError, Section
from detsan.training.models.yolo.grid import Scale
from detsan.training.models.yolo.head import init_objectness_bias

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
