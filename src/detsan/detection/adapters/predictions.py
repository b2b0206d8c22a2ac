"""What the predictions in a criterion's call say about the targets beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from detsan.detection.adapters.adapter import DetectionBatch
from detsan.detection.targets import BoxConvention


def with_predictions(batch: DetectionBatch, parts: Sequence[Any]) -> DetectionBatch:
    """The batch with the evidence among `parts`, which are the call's containers and tensors."""
    for outputs in (part for part in parts if isinstance(part, Mapping)):
        if "pred_boxes" in outputs and "pred_logits" in outputs:  # the DETR family
            return replace(
                batch,
                habit=BoxConvention("cxcywh", relative=True),
                predictions=outputs["pred_boxes"],
                num_classes=getattr(outputs["pred_logits"], "shape", (None,))[-1],
            )
        if any("box" in str(key) and _are_relative_boxes(value) for key, value in outputs.items()):
            return replace(batch, if_in_pixels="warning")
    # With no name, they may be offsets within a cell, to which the criterion converts the targets.
    return replace(batch, if_in_pixels="note") if any(map(_are_relative_boxes, parts)) else batch


def _are_relative_boxes(value: Any) -> bool:
    is_sigmoid = type(getattr(value, "grad_fn", None)).__name__.startswith("Sigmoid")
    return is_sigmoid and len(value.shape) == 3 and value.shape[2] == 4
