"""The calls of Ultralytics, Transformers and Detectron2, as images, targets and a contract.

None of them is imported. A call that does not have the expected form is left alone.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from detsan.findings import Finding
from detsan.sanitizer import internals
from detsan.sanitizer.internals import Arguments
from detsan.sanitizer.recording.calls import Call
from detsan.targets import BoxConvention, Classes
from detsan.targets.batch import BatchFindings
from detsan.targets.contract import Contract

# They match without a grid, and their mixups may lay an image over itself.
_HARMLESS = ("box-center-on-edge", "box-duplicate")


class DetectionBatch(NamedTuple):
    images: Sequence[Tensor]
    targets: list[dict[str, Tensor]]
    contract: Contract


Reader = Callable[[Any, Arguments, dict[str, Any]], DetectionBatch | None]


def given_to(call: Call) -> DetectionBatch | None:
    model: Any = internals.uncompiled(call.module)
    if isinstance(model, nn.DataParallel):
        model = model.module
    kind: type = type(model)
    read = _reader_of(kind)
    if read is None or internals.has_input_hooks(model):  # which may convert the targets
        return None
    return read(model, *call.inputs.tree)


def severity_overrides(verdict: BatchFindings) -> Iterator[tuple[Finding, list[int]]]:
    for finding, positions in verdict.findings:
        if finding.rule == "box-degenerate":  # unlike torchvision, they train on past it
            finding = replace(finding, severity="warning")
        if finding.rule not in _HARMLESS:
            yield finding, positions


def _ultralytics(model: Any, args: Arguments, kwargs: dict[str, Any]) -> DetectionBatch | None:
    batch: Any = args[0] if args and isinstance(args[0], Mapping) else {}
    images, positions, labels, boxes = map(batch.get, ("img", "batch_idx", "cls", "bboxes"))
    if not (_has_axes(images, 4) and _has_axes(boxes, 2) and boxes.shape[1] == 4):  # 5 if rotated
        return None
    if not all(isinstance(t, Tensor) and t.numel() == len(boxes) for t in (positions, labels)):
        return None
    criterion = getattr(model, "criterion", None)
    if criterion is not None and _library_of(type(criterion)) != "ultralytics":
        return None
    positions, labels, boxes = positions.flatten().cpu(), labels.flatten().cpu(), boxes.cpu()
    rows = (positions == n for n in range(len(images)))
    targets = [{"boxes": boxes[own], "labels": labels[own]} for own in rows]
    return DetectionBatch(images, targets, _relative_centres(getattr(model, "nc", None)))


def _transformers(model: Any, args: Arguments, kwargs: dict[str, Any]) -> DetectionBatch | None:
    images: Any = kwargs.get("pixel_values", next(iter(args), None))
    labels = kwargs.get("labels")
    if not (_has_axes(images, 4) and isinstance(labels, list | tuple) and labels):
        return None
    if not all(isinstance(t, Mapping) and "boxes" in t and "class_labels" in t for t in labels):
        return None
    targets = [{"boxes": t["boxes"], "labels": t["class_labels"]} for t in labels]
    # Where there is a text, its phrases are the classes.
    has_text = "input_ids" in inspect.signature(type(model).forward).parameters
    count = None if has_text else getattr(model.config, "num_labels", None)
    return DetectionBatch(images, targets, _relative_centres(count))


def _detectron2(model: Any, args: Arguments, kwargs: dict[str, Any]) -> DetectionBatch | None:
    records = args[0] if args and isinstance(args[0], list) else []
    try:
        images = [record["image"] for record in records]
        objects = [record["instances"] for record in records]
        # Its heads ignore an object of class -1, so that is no fault.
        targets = [{"boxes": o.gt_boxes.tensor, "labels": o.gt_classes.clamp(0)} for o in objects]
    except (LookupError, AttributeError, TypeError):
        return None
    if not targets or any(target["boxes"].shape[-1] != 4 for target in targets):  # 5 if rotated
        return None
    count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    return DetectionBatch(images, targets, Contract(classes=Classes(count), image_max=None))


_READERS: dict[str, Reader] = {
    "detectron2": _detectron2,
    "transformers": _transformers,
    "ultralytics": _ultralytics,
}


@cache
def _reader_of(kind: type) -> Reader | None:
    """A subclass with its own forward pass or loss may take other targets."""
    definers = {
        next(_library_of(base) for base in kind.__mro__ if name in vars(base))
        for name in ("forward", "loss", "init_criterion")
        if any(name in vars(base) for base in kind.__mro__)
    }
    return _READERS.get(definers.pop()) if len(definers) == 1 else None


def _library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _has_axes(value: Any, count: int) -> bool:
    return internals.has_values(value) and value.dim() == count


def _relative_centres(class_count: int | None) -> Contract:
    return Contract(BoxConvention("cxcywh", relative=True), Classes(class_count), image_max=None)
