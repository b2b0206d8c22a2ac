"""What a torchvision detector expects. Users swap its heads, so it is read from the live model."""

from typing import Any

import numpy as np

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.arrays import Floats, is_image_list
from detsan.detection.targets import Classes
from detsan.detection.targets.objects import Contract

_PIXEL_MEAN = 10  # a mean above this is in 0..255, not in 0..1


class TorchvisionAdapter(Adapter):
    def knows(self, module: Any) -> bool:
        has_heads = hasattr(module, "roi_heads") or hasattr(module, "anchor_generator")
        return has_heads and hasattr(module, "transform")

    def parse_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DetectionBatch | None:
        given = dict(zip(("images", "targets"), args, strict=False)) | kwargs
        images, targets = given.get("images", ()), given.get("targets")
        if not (hasattr(images, "shape") or is_image_list(images)):
            return None  # a subclass takes other arguments
        contract = contract_of(module, module.training)
        return DetectionBatch(images, () if targets is None else targets, contract)


def contract_of(model: Any, training: bool) -> Contract:
    heads = getattr(model, "roi_heads", None)
    fields = ["boxes", "labels"]
    fields += ["masks"] * (getattr(heads, "mask_predictor", None) is not None)
    fields += ["keypoints"] * (getattr(heads, "keypoint_predictor", None) is not None)
    # In evaluation the targets are only resized, and give no loss.
    required = fields if training else fields[:1]
    return Contract(
        classes=_classes(model) if training else Classes(),
        required=tuple(required),
        optional=tuple(fields[len(required) :]),
        image_max=_image_max(getattr(model, "transform", None)),
        torchvision=True,
        background_label_rows=_background_label_rows(model, fields) if training else 1,
    )


def anchor_sizes(model: Any) -> Floats | None:
    """Return (A, 2) widths and heights, for the detectors that match objects to anchors by size."""
    if hasattr(model, "center_sampling_radius"):  # FCOS matches by position
        return None
    generator: Any = getattr(getattr(model, "rpn", model), "anchor_generator", None)
    if not hasattr(generator, "sizes") or not hasattr(generator, "aspect_ratios"):
        return None
    levels = zip(generator.sizes, generator.aspect_ratios, strict=False)
    return np.array(
        [
            (size / r**0.5, size * r**0.5)
            for sizes, ratios in levels
            for size in sizes
            for r in ratios
        ]
    )


def resize_factors(model: Any, image_size_hw: Floats) -> list[Floats]:
    """Return (M, 2) factors for width and height, for each size that the model may choose."""
    transform = model.transform
    if getattr(transform, "_skip_resize", False):
        return [np.ones_like(image_size_hw)]
    if transform.fixed_size is not None:
        return [np.array(transform.fixed_size) / image_size_hw[:, ::-1]]
    shorter, longer = image_size_hw.min(1, keepdims=True), image_size_hw.max(1, keepdims=True)
    return [np.minimum(side / shorter, transform.max_size / longer) for side in transform.min_size]


def _classes(model: Any) -> Classes:
    """Read the classes. R-CNNs and SSD have a background column; RetinaNet and FCOS do not."""
    if hasattr(model, "roi_heads"):
        scores = getattr(getattr(model.roi_heads, "box_predictor", None), "cls_score", None)
        return Classes(getattr(scores, "out_features", None), background=True)
    head = getattr(getattr(model, "head", None), "classification_head", None)
    if head is not None and hasattr(head, "num_columns"):
        return Classes(head.num_columns, background=True)
    return Classes(getattr(head, "num_classes", None))


def _background_label_rows(model: Any, fields: list[str]) -> int | None:
    """Return `Contract.background_label_rows`.

    Mask R-CNN and SSD use the labels of an image with no boxes, and FCOS uses their length.
    """
    if "masks" in fields or hasattr(model, "neg_to_pos_ratio"):
        return None
    return 0 if hasattr(model, "center_sampling_radius") else 1


def _image_max(transform: Any) -> float | None:
    """Return the value of white. None if the model does not normalize, and so takes any range."""
    mean = [float(value) for value in getattr(transform, "image_mean", None) or ()]
    if not any(mean):
        return None
    return 255.0 if max(mean) > _PIXEL_MEAN else 1.0
