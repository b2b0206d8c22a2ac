"""Choosing the contract that a Dataset's samples are checked against."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from detsan.detection.adapters.classes import stated_class_count
from detsan.detection.adapters.torchvision import TorchvisionAdapter, contract_of
from detsan.detection.targets import BoxConvention, BoxFormat, Classes
from detsan.detection.targets.contract import Contract
from detsan.detection.targets.conversion import are_mostly_relative, target_to_numpy
from detsan.errors import DetsanError
from detsan.sanitizer.dataset_scan.parsing import ParsedSample


def choose_contract(
    first: list[ParsedSample], model: Any, num_classes: int | None, box_format: BoxFormat | None
) -> Contract:
    """Choose from the user's options first, then the model, then the form of the first samples."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    if detector := next(filter(TorchvisionAdapter().knows, parts), None):
        contract = contract_of(detector, training=True)
        # If the images are not tensors yet, more transforms will run before the model gets them.
        contract = replace(contract, torchvision=all(isinstance(d.image, Tensor) for d in first))
        box_format = box_format or "xyxy"
    else:
        contract = Contract(classes=Classes(num_classes or _class_count(model)))
    if num_classes is not None:
        contract = replace(contract, classes=replace(contract.classes, count=num_classes))
    # An empty list or tensor fits several formats, so prefer samples that have boxes.
    with_boxes = list(filter(_has_boxes, first)) or first
    box_format = box_format or next((d.box_format for d in with_boxes if d.box_format), "xyxy")
    relative = box_format == "cxcywh" and are_mostly_relative(d.as_numpy()[1] for d in first)
    return replace(contract, convention=BoxConvention(box_format, relative))


def _has_boxes(parsed: ParsedSample) -> bool:
    target = target_to_numpy(parsed.target)
    return isinstance(target, dict) and bool(getattr(target.get("boxes"), "size", 0))


def _class_count(model: Any) -> int | None:
    if model is None:
        return None
    if count := stated_class_count(model):
        return count
    raise DetsanError(
        f"cannot tell how many classes {type(model).__name__} has: give --num-classes"
    )
