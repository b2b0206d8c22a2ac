"""The contract that a Dataset's samples are held to."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from detsan.dataset_check.forms import ParsedSample, as_numpy
from detsan.errors import DetsanError
from detsan.sanitizer.checks.targets.models import contract_of
from detsan.targets import BoxConvention, BoxFormat, Classes
from detsan.targets.contract import Contract
from detsan.targets.conversion import are_mostly_relative, target_to_numpy


def choose_contract(
    first: list[ParsedSample], model: Any, num_classes: int | None, box_format: BoxFormat | None
) -> Contract:
    """What the user says comes first, then the model, then the form of the first samples."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    if detector := next(filter(_is_torchvision_detector, parts), None):
        contract = _training_contract(detector)
        # An image that is no tensor yet has further to go before the model sees it.
        contract = replace(contract, torchvision=all(isinstance(d.image, Tensor) for d in first))
        box_format = box_format or "xyxy"
    else:
        contract = Contract(classes=Classes(num_classes or _stated_class_count(model)))
    if num_classes is not None:
        contract = replace(contract, classes=replace(contract.classes, count=num_classes))
    # An empty list or tensor fits several forms, so samples with boxes say more.
    telling = list(filter(_has_boxes, first)) or first
    box_format = box_format or next((d.box_format for d in telling if d.box_format), "xyxy")
    relative = box_format == "cxcywh" and are_mostly_relative(as_numpy(d)[1] for d in first)
    return replace(contract, convention=BoxConvention(box_format, relative))


def _has_boxes(drawn: ParsedSample) -> bool:
    target = target_to_numpy(drawn.target)
    return isinstance(target, dict) and bool(getattr(target.get("boxes"), "size", 0))


def _is_torchvision_detector(module: nn.Module) -> bool:
    has_heads = hasattr(module, "roi_heads") or hasattr(module, "anchor_generator")
    return has_heads and hasattr(module, "transform")


def _training_contract(detector: nn.Module) -> Contract:
    was_training, detector.training = detector.training, True
    try:
        return contract_of(detector)
    finally:
        detector.training = was_training


def _stated_class_count(model: Any) -> int | None:
    if model is None:
        return None
    for owner in (model, getattr(model, "config", None)):
        for name in ("num_classes", "num_labels", "nc"):
            if isinstance(count := getattr(owner, name, None), int):
                return count
    raise DetsanError(
        f"cannot tell how many classes {type(model).__name__} has: give --num-classes"
    )
