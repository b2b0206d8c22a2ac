"""The first images of a pass, which a watched process saves for the page of `--html`."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from detsan.files import replacing
from detsan.findings import Sample
from detsan.targets import BoxConvention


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
    has_backward: bool = False
    began: float = field(default_factory=time.time)

    @property
    def is_from_loader(self) -> bool:
        return any(image.sample.dataset for image in self.images)

    @property
    def merit(self) -> tuple[float, ...]:
        """Of each phase, the page shows the highest: the first training, the latest validation.

        Real data beats a dummy input, and a trained model beats a sanity check.
        """
        first_rank = -(self.rank or 0)
        if self.is_training:
            return self.is_from_loader, self.has_backward, bool(self.model), first_rank, -self.began
        predicts = any(image.predictions for image in self.images)
        has_targets = bool(self.targets_from)
        return self.is_from_loader, self.steps > 0, predicts, has_targets, first_rank, self.began

    def save(self, path: Path) -> None:
        """Write JSON and arrays, and no pickle. Write errors, such as a full disk, are ignored."""
        arrays: dict[str, Any] = {}

        def encode(value: Any) -> Any:
            if is_dataclass(value):
                return {"class": type(value).__name__, **vars(value)}
            arrays[name := str(len(arrays))] = value
            return {"array": name}

        text = json.dumps(self, default=encode)
        with suppress(OSError), replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, json=text, **arrays)


_CLASSES = {k.__name__: k for k in (Annotations, BoxConvention, Preview, PreviewImage, Sample)}


def load_preview(path: Path) -> Preview | None:
    """None if its process has removed it in the meantime."""

    def decode(fields: dict[str, Any]) -> Any:
        if "array" in fields:
            return arrays[fields["array"]]
        values = {key: tuple(v) if type(v) is list else v for key, v in fields.items()}
        return _CLASSES[values.pop("class")](**values)

    with suppress(OSError, BadZipFile), np.load(path) as arrays:
        preview: Preview = json.loads(str(arrays["json"]), object_hook=decode)
        return preview
    return None
