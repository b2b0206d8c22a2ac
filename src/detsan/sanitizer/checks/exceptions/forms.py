"""A value of the wrong kind: a Pillow image or an array in place of a tensor, or None."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from detsan.findings import Finding
from detsan.sanitizer.checks.exceptions.expressions import FailedFrame
from detsan.sanitizer.checks.exceptions.scene import Cause, Context, Scene
from detsan.sanitizer.checks.exceptions.values import is_pillow, parts_in
from detsan.sanitizer.recording.peeking import reduced

_NAMES = {"pillow": "a Pillow image", "array": "a NumPy array", "list": "a list of numbers"}
_HELP = {
    "pillow": "Convert each image in the dataset, with torchvision's to_tensor or ToTensor().",
    "array": "Convert it with torch.as_tensor, or an (H, W, C) image with torchvision's to_tensor.",
    "list": "Convert it with torch.as_tensor, in the dataset.",
}
_MOVES = ("to", "cuda")
_LEAVES_TORCH = ("cpu", "numpy", "detach")  # called on an array, they show one conversion too many
_WANTS_TENSOR = re.compile(r"tensor", re.IGNORECASE)
_REFUSED = re.compile(r"unsupported operand|not subscriptable")
_SIZE_CALLED = re.compile(r"'(tuple|int)' object is not callable")  # as in image.size(0)


@dataclass(frozen=True)
class NotTensor:
    kind: str  # a key of `_NAMES`
    attribute: str | None = None  # the tensor's, which it lacks


def _kind_of(value: Any) -> str | None:
    if is_pillow(value):
        return "pillow"
    if type(value := reduced(value)) is np.ndarray:
        return "array"
    inside = [part for part in parts_in(value) if type(part) is not list]
    is_numbers = type(value) is list and all(type(part) in (int, float) for part in inside)
    return "list" if is_numbers else None


def not_tensor(error: BaseException, message: str, frames: list[FailedFrame]) -> NotTensor | None:
    """Return what the exception refused, if a tensor would have been taken."""
    if isinstance(error, AttributeError):
        kind, name = _kind_of(error.obj), error.name or ""
        fits = name in _MOVES if kind == "list" else name not in _LEAVES_TORCH
        return NotTensor(kind, name) if kind and fits and hasattr(Tensor, name) else None
    if not isinstance(error, TypeError | ValueError | AssertionError):
        return None
    for frame in frames:
        for part in (part for _, value in frame.operands for part in parts_in(value)):
            kind = _kind_of(part)
            if kind and kind != "list" and _is_refused(part, kind, message, frame):
                return NotTensor(kind)
    return None


def _is_refused(value: Any, kind: str, message: str, frame: FailedFrame) -> bool:
    if _SIZE_CALLED.search(message):
        return any(getattr(node, "attr", None) == "size" for node in frame.nodes[:2])
    # The type must be named as what was given. "should be PIL Image or ndarray" names neither.
    name = type(value).__name__
    is_named = re.search(rf"(?:[.'(!]|[Gg]ot:? |not |found |, ){name}\b(?! or)", message)
    is_for_tensors = _WANTS_TENSOR.search(message) and not re.search(r"Got .*Tensor", message)
    return bool(is_named and (is_for_tensors or (kind == "pillow" and _REFUSED.search(message))))


def explain_not_tensor(found: NotTensor) -> Cause:
    # An array would do as well as a tensor, or the object may not come from the dataset.
    is_sure = found.kind != "list" and not hasattr(np.ndarray, found.attribute or "to")
    finding = Finding(
        "sample-not-tensor",
        f"{_NAMES[found.kind]} is used as a tensor",
        certainty="proven" if is_sure else "likely",
        help=_HELP[found.kind],
    )
    return Cause(finding, is_faulty=partial(_holds, found.kind))


def _holds(kind: str, sample: Any) -> bool:
    return any(_kind_of(part) == kind for part in parts_in(sample))


def explain_none(scene: Scene, context: Context) -> Cause | None:
    """Explain a None that no missing file accounts for."""
    if "NoneType" not in scene.message:
        return None
    if context.is_collating:
        finding = Finding(
            "target-malformed",
            "a sample is None, or holds None",
            certainty="likely",
            why="The collate function cannot put None into a batch.",
            help="Return an image and a target for every index. For an image with no objects, "
            "return boxes of shape (0, 4).",
        )
        return Cause(finding, is_faulty=lambda sample: any(p is None for p in parts_in(sample)))
    for variable, value in scene.used.items():
        other = context.passing.of(variable)
        if value.kind == "none" and other and other.boxes is not None:
            finding = Finding(
                "annotation-missing" if context.is_loading else "target-malformed",
                f"{variable} is None, where other samples have their objects",
                "error",
                "likely",
                why="The code needs a table of objects for every sample.",
                help="Restore this sample's annotations. If it has no objects, use a table with "
                "no rows in place of None.",
            )
            return Cause(finding)
    return None
