"""Rotated boxes, which every framework gives as rows of (cx, cy, w, h, angle)."""

from dataclasses import replace

import numpy as np

from detsan.detection.adapters.adapter import DetectionBatch, Overrides

# These rules need the corners, which the rotation moves.
_NEED_CORNERS: Overrides = dict.fromkeys(("box-outside-image", "box-format", "mask-box-mismatch"))


def without_angles(batch: DetectionBatch) -> DetectionBatch:
    """A NumPy batch with (N, 4) boxes. An angle that is not finite makes its box's size NaN."""
    targets = []
    for target in batch.targets:
        rows = target["boxes"].reshape(-1, 5)
        boxes = rows[:, :4].astype(float)
        boxes[~np.isfinite(rows[:, 4]), 2:] = np.nan
        targets.append({**target, "boxes": boxes})
    overrides = {**batch.severity_overrides, **_NEED_CORNERS}
    return replace(batch, targets=targets, severity_overrides=overrides, is_rotated=True)
