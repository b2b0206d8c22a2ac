"""The .weights format: a header, then each convolution's float32 values, in the .cfg's order."""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from detsan.datasets.text import read_bytes
from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.findings import Location
from detsan.training.models.darknet.cfg import DarknetFileError, Section
from detsan.training.models.darknet.network import DarknetNetwork

_VERSION = (0, 2, 0)
# The last field counts the images seen. At 0, Darknet fine-tunes from its first step.
SAVED_HEADER = struct.pack("<3iq", *_VERSION, 0)
_PARTIAL_NAME = re.compile(r"\.conv\.(\d+)(\.weights)?$")
_REMEDY = (
    "Use the .cfg that the file was trained with, or download the file again. To start from "
    "weights for other classes, name a copy like yolov3.conv.81: then only 81 layers are read."
)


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
