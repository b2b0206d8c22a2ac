"""Where a model keeps its limit on the number of detections."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_RAISE = "Raise {} above the number of objects in your most crowded images."


@dataclass(frozen=True)
class Limit:
    count: int
    whose: str  # completes "... at most N detections"
    setting: str  # completes "Raise ..."
    caveat: str = ""

    @property
    def help(self) -> str:
        return f"{_RAISE.format(self.setting)} {self.caveat}".strip()


_MODEL, _RPN = "the model returns", "the RPN's proposals allow"
# The path from any of the model's modules to a limit, whose it is, and the name that users set.
_SETTINGS: tuple[tuple[tuple[Any, ...], str, str], ...] = (
    # torchvision
    (("detections_per_img",), _MODEL, "detections_per_img (box_detections_per_img in an R-CNN)"),
    (("_post_nms_top_n", "testing"), _RPN, "rpn_post_nms_top_n_test"),
    # MMDetection
    (("test_cfg", "max_per_img"), _MODEL, "max_per_img in test_cfg"),
    (("test_cfg", "rcnn", "max_per_img"), _MODEL, "max_per_img in test_cfg.rcnn"),
    # Detectron2
    (("test_topk_per_image",), _MODEL, "TEST.DETECTIONS_PER_IMAGE"),
    (("max_detections_per_image",), _MODEL, "TEST.DETECTIONS_PER_IMAGE"),
    (("post_nms_topk", False), _RPN, "MODEL.RPN.POST_NMS_TOPK_TEST"),
    # EfficientDet, and detsan's own YOLO
    (("max_det_per_image",), _MODEL, "max_det_per_image"),
    (("config", "max_detections"), _MODEL, "max_detections"),
)


class ModelLimits:
    """The modules that hold a limit. Scripts change their limits, so each is read when needed."""

    def __init__(self, model: Any) -> None:
        self._holders = [
            (weakref.ref(part), path, whose, name)
            for part in model.modules()
            for path, whose, name in _SETTINGS
            if path[0] in vars(part) and _follow(part, path)
        ]

    def lowest(self) -> Limit | None:
        """Where several detectors have the same setting, the highest of them counts."""
        highest: dict[tuple[Any, ...], Limit] = {}
        for part, path, whose, name in self._holders:
            count = _follow(part(), path)
            if count > (highest[path].count if path in highest else 0):
                highest[path] = Limit(count, whose, name)
        return min(highest.values(), key=lambda limit: limit.count, default=None)


def query_limit(output: Any) -> Limit | None:
    """A model of the DETR family finds one object with each query."""
    if not (isinstance(output, Mapping) and ("pred_logits" in output or "logits" in output)):
        return None
    shape: tuple[int, ...] = getattr(output.get("pred_boxes"), "shape", ())
    if len(shape) != 3 or shape[2] != 4 or not shape[1]:
        return None
    return Limit(shape[1], "the model's queries allow", "num_queries")


def _follow(node: Any, path: tuple[Any, ...]) -> int:
    """0 if there is no such limit."""
    for key in path:
        node = node.get(key) if isinstance(node, Mapping) else getattr(node, str(key), None)
    return max(node, 0) if type(node) is int else 0
