"""torchvision's functions whose indices are in range whatever the targets are.

They index with what `where`, `topk`, `max` or `nms` has just returned for the same tensors. That is
two thirds of a Mask R-CNN's indexing. What depends on labels or on `randperm` is not listed.
"""

from types import FrameType

_DETECTION = "torchvision.models.detection"
_READS = {
    f"{_DETECTION}._utils": {"set_low_quality_matches_"},
    f"{_DETECTION}.rpn": {"assign_targets_to_anchors", "filter_proposals", "compute_loss"},
    f"{_DETECTION}.roi_heads": {"select_training_samples", "postprocess_detections", "forward"},
    "torchvision.ops.boxes": {"_batched_nms_vanilla"},
    "torchvision.ops.poolers": {"_multiscale_roi_align"},
}
_WRITES = _READS | {
    f"{_DETECTION}._utils": {"set_low_quality_matches_", "__call__"},
    f"{_DETECTION}.roi_heads": {"assign_targets_to_proposals"},
}


def is_safe_caller(frame: FrameType, writes: bool) -> bool:
    functions = (_WRITES if writes else _READS).get(frame.f_globals.get("__name__", ""), ())
    return frame.f_code.co_name in functions
