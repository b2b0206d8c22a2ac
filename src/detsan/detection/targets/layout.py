"""Rules for the keys, shapes and dtypes of one sample. They read no values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from detsan.detection.arrays import dtype_name, to_numpy
from detsan.detection.targets.objects import Contract
from detsan.findings import Finding, counted

_SHAPES = {"boxes": "(N, 4)", "labels": "(N,)", "masks": "(N, H, W)", "keypoints": "(N, K, 3)"}
_EMPTY_SHAPES = {"boxes": (0, 4), "labels": (0,), "masks": (0, 0, 0), "keypoints": (0, 0, 3)}
_NOUNS = {"labels": "label", "masks": "mask", "keypoints": "keypoint row"}


def target_to_numpy(target: Any) -> Any:
    """Return the target with its fields as NumPy arrays, as far as they can be converted."""
    if not isinstance(target, Mapping):
        return target
    fields = dict(target)
    for key in _EMPTY_SHAPES.keys() & fields.keys():
        # An empty list is valid for any field, so give it that field's shape.
        is_empty = isinstance(fields[key], list | tuple) and not fields[key]
        fields[key] = np.zeros(_EMPTY_SHAPES[key]) if is_empty else to_numpy(fields[key])
    return fields


def check_layout(
    target: Any, size_hw: tuple[int, int] | None, contract: Contract
) -> tuple[list[Finding], Mapping[str, Any]]:
    """Return the findings, and the fields that are well formed enough to check their values."""
    if not isinstance(target, Mapping):
        return [_malformed(f"a target is a {type(target).__name__}, not a dict")], {}
    if not contract.torchvision and _is_usual(target, size_hw, contract):
        return [], target
    findings: list[Finding] = []
    usable: dict[str, Any] = {}
    for key in (*contract.required, *contract.optional):
        if key not in target:
            if key in contract.required:
                held = ", ".join(map(str, target)) or "nothing"
                findings.append(_malformed(f'a target has no "{key}"; it holds {held}'))
        elif key == "labels" and _are_unread_labels(target[key], usable.get("boxes"), contract):
            continue
        elif problem := _form_problem(key, target[key], contract):
            findings.append(_malformed(problem))
        else:
            usable[key] = target[key]
    if "boxes" not in usable:
        return findings, {}
    findings += _check_pairing(usable, size_hw)
    return findings, usable


def _is_usual(target: Mapping[str, Any], size_hw: Any, contract: Contract) -> bool:
    """Whether it has boxes, labels and perhaps masks, in shapes that break no rule below.

    Nearly every target has, and this is much faster to test than the rules.
    """
    try:
        count = target["boxes"].shape[0]
        return bool(
            target["boxes"].shape == (count, 4)
            and target["labels"].shape == (count,)
            and len(target) == 2 + ("masks" in target)
            and ("masks" not in target or target["masks"].shape == (count, *(size_hw or ())))
            and contract.required == ("boxes",)
        )
    except (KeyError, AttributeError, IndexError):
        return False


def _are_unread_labels(labels: Any, boxes: Any, contract: Contract) -> bool:
    """Whether these are labels in a table, which the model never reads as there are no boxes."""
    rows = contract.background_label_rows
    if boxes is None or boxes.shape[0] or rows is None or len(getattr(labels, "shape", ())) != 2:
        return False
    return labels.shape[0] <= rows and not (contract.torchvision and dtype_name(labels) != "int64")


def _form_problem(key: str, value: Any, contract: Contract) -> str | None:
    if not hasattr(value, "is_cuda" if contract.torchvision else "shape"):
        return f'"{key}" is a {type(value).__name__}, not a tensor'
    shape = tuple(value.shape)
    if len(shape) != len(_EMPTY_SHAPES[key]) or (key == "boxes" and shape[1] != 4):
        return f'"{key}" has shape {shape}, not {_SHAPES[key]}'
    if key == "labels" and contract.torchvision and dtype_name(value) != "int64":
        return f'"labels" is {dtype_name(value)}, not int64'
    return None


def _check_pairing(usable: dict[str, Any], size_hw: tuple[int, int] | None) -> Iterator[Finding]:
    """Compare each field's shape with the boxes and the image. Remove mismatches from `usable`."""
    boxes = usable["boxes"].shape[0]
    for key in _NOUNS:
        if key in usable and usable[key].shape[0] != boxes:
            yield _count_mismatch(boxes, key, usable.pop(key).shape[0])
    if "masks" in usable and boxes and size_hw and tuple(usable["masks"].shape[1:]) != size_hw:
        height, width = usable.pop("masks").shape[1:]
        yield Finding(
            "mask-size-mismatch",
            f"masks are {width} x {height}, but their image is {size_hw[1]} x {size_hw[0]}",
        )


def _count_mismatch(boxes: int, key: str, count: int) -> Finding:
    message = f"{counted(boxes, 'box')} but {counted(count, _NOUNS[key])}"
    evidence = {"boxes": boxes, key: count}
    if count > boxes:
        why = f"Boxes and {key} are paired by position, so the pairs may be wrong."
        return Finding("target-count-mismatch", message, "warning", why=why, evidence=evidence)
    if key != "masks":
        return Finding("target-count-mismatch", message, evidence=evidence)
    merged = "Give each object its own plane: masks = id_map == ids[:, None, None]"
    return Finding(
        "target-count-mismatch",
        message,
        why=(
            "Mask R-CNN looks up each box's mask in roi_align, which does not check that it is "
            'there. On a GPU this is "an illegal memory access", reported at a later line.'
        ),
        help=merged if count == 1 else "",
        evidence=evidence,
    )


def _malformed(message: str) -> Finding:
    return Finding("target-malformed", message)


# TEMPORARY: old import paths
# isort: off

__all__ = ["dtype_name"]
