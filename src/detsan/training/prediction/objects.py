"""One image's detections as NumPy arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detsan.errors import DetsanError
from detsan.training.models import Detections

_MAX_MASK_BYTES = 4 * 2**30


class Prediction:
    """The N objects found in one image, best first, in the image's own pixels."""

    boxes: NDArray[np.float32]  # (N, 4) x1, y1, x2, y2
    scores: NDArray[np.float32]  # (N,)
    labels: NDArray[np.int64]  # (N,) indices of the class names
    names: list[str]  # each object's class

    def __init__(
        self, detections: Detections, size_hw: Sequence[int], class_names: Sequence[str]
    ) -> None:
        self._detections, self._size_hw = detections, size_hw
        self.boxes = detections.boxes_xyxy.numpy().copy()
        self.scores, self.labels = detections.scores.numpy(), detections.labels.numpy()
        self.names = [class_names[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"<Prediction of {len(self)} objects: boxes, scores, labels, names, masks>"

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, H, W) booleans, drawn on first use. None if the model predicts only boxes."""
        if self._detections.mask_grids is None:
            return None
        height, width = self._size_hw
        if (size := len(self) * height * width) > _MAX_MASK_BYTES:
            raise DetsanError(
                f"{len(self):,} masks of {width} x {height} px would take {size / 2**30:,.0f} GB: "
                "use label_map, which holds them all in one image"
            )
        masks = np.zeros((len(self), height, width), bool)
        for mask, patch in zip(masks, self._detections.mask_patches(self._size_hw), strict=True):
            mask[patch.rows, patch.columns] = patch.inside.numpy()
        return masks

    @cached_property
    def label_map(self) -> NDArray[Any] | None:
        """(H, W): 0 for background, and n + 1 for object n. The better object wins an overlap."""
        if self._detections.mask_grids is None:
            return None
        numbers = np.zeros(self._size_hw, np.uint16 if len(self) < 2**16 else np.int32)
        for number, patch in enumerate(self._detections.mask_patches(self._size_hw), start=1):
            region = numbers[patch.rows, patch.columns]
            region[patch.inside.numpy() & (region == 0)] = number
        return numbers
