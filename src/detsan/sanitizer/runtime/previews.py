"""The first images of a pass, which a watched process saves for the page of `--html`."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.detection.targets import BoxConvention
from detsan.files import replacing
from detsan.findings import Sample

_HEADER = "preview.npz"


@dataclass
class Annotations:
    """The targets or the predictions of one image, with bad values left as they are."""

    boxes: NDArray[Any]  # (N, 4)
    labels: NDArray[Any] | None
    scores: NDArray[Any] | None
    count: int  # with those that were left out
    frame_hw: tuple[float, float]  # the whole image's size, in the boxes' pixels
    masks: NDArray[np.uint8] | None = None  # shrunk, with their rows packed by `np.packbits`
    mask_hw: tuple[int, int] = (0, 0)  # before that
    mask_step: int = 1


@dataclass
class PreviewImage:
    sample: Sample
    values: NDArray[np.float32]  # (h, w, 1 or 3): shrunk, and still normalized
    shape: tuple[int, int, int]  # (C, H, W)
    dtype: str
    value_range: tuple[float, float]  # of the finite values
    not_finite: int
    unpadded_hw: tuple[float, float]  # what relative boxes are measured against
    targets: Annotations | None = None
    predictions: Annotations | None = None


@dataclass
class Preview:
    is_training: bool
    steps: int  # the training steps before it
    rank: int | None
    model: str | None = None  # None while no model has got the images
    images: list[PreviewImage] = field(default_factory=list)
    targets_from: str | None = None  # a module's class, or "the loader"
    convention: BoxConvention | None = None  # if the model is known to expect one
    habit: BoxConvention | None = None
    is_rotated: bool = False
    is_from_loader: bool = False
    has_backward: bool = False
    began: float = field(default_factory=time.time)

    @property
    def is_dummy(self) -> bool:
        """Whether the model was only probed, as to find its strides or to export it."""
        if self.is_from_loader or self.targets_from:
            return False
        is_blank = all(image.value_range[0] == image.value_range[1] for image in self.images)
        predicts = any(image.predictions for image in self.images)
        return is_blank or not (self.is_training or self.steps or predicts)

    @property
    def merit(self) -> tuple[float, ...]:
        """Of each phase, the page shows the highest: the first training, the latest validation.

        Real data beats a dummy input, and a trained model beats a sanity check.
        """
        first_rank = -(self.rank or 0)
        if self.is_dummy:
            return ()
        if self.is_training:
            is_real = bool(self.model) and (self.is_from_loader or self.has_backward)
            return is_real, self.is_from_loader, self.has_backward, first_rank, -self.began
        predicts = any(image.predictions for image in self.images)
        has_targets = bool(self.targets_from)
        return self.is_from_loader, self.steps > 0, predicts, has_targets, first_rank, self.began

    def save(self, folder: Path, start: int) -> None:
        """Write it, with its images from `start` on. Errors, such as a full disk, are ignored."""
        with suppress(OSError):
            for number in range(start, len(self.images)):
                _save(self.images[number], folder / f"image-{number}.npz")
            _save(replace(self, images=[]), folder / _HEADER)


def load_preview(folder: Path) -> Preview | None:
    """None if its process has not finished writing it, or has removed it in the meantime."""
    with suppress(OSError):
        preview: Preview = _load(folder / _HEADER)
        preview.images = [_load(path) for path in sorted(folder.glob("image-*.npz"))]
        return preview if preview.images else None
    return None


def _save(record: object, path: Path) -> None:
    """As JSON and arrays. Others may write to the folder, so the launcher reads no pickle."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            return {"class": type(value).__name__, **vars(value)}
        arrays[name := str(len(arrays))] = value
        return {"array": name}

    text = json.dumps(record, default=encode)
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, json=text, **arrays)


def _load(path: Path) -> Any:
    known = Annotations, BoxConvention, Preview, PreviewImage, Sample
    classes: dict[Any, Any] = {kind.__name__: kind for kind in known}

    def decode(fields: dict[str, Any]) -> Any:
        if "array" in fields:
            return arrays[fields["array"]]
        values = {key: tuple(v) if type(v) is list else v for key, v in fields.items()}
        return classes[values.pop("class")](**values)

    with np.load(path) as arrays:
        return json.loads(str(arrays["json"]), object_hook=decode)
