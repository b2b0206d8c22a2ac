"""Rules for the keys, shapes and dtypes of one sample. They read no values."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from detsan.detection.targets.contract import Contract
from detsan.findings import Finding, counted

_SHAPES = {"boxes": "(N, 4)", "labels": "(N,)", "masks": "(N, H, W)", "keypoints": "(N, K, 3)"}
_DIMENSIONS = {"boxes": 2, "labels": 1, "masks": 3, "keypoints": 3}
_NOUNS = {"labels": "label", "masks": "mask", "keypoints": "keypoint row"}


def dtype_name(array: Any) -> str:
    return _name_of(array.dtype)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(array: Any) -> bool:
    return "float" in dtype_name(array)


def image_size_hw(image: Any, contract: Contract) -> tuple[int, int]:
    shape = image.shape
    channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0] and not contract.torchvision
    return (shape[0], shape[1]) if channels_last else (shape[-2], shape[-1])


def check_layout(
    target: Any, size_hw: tuple[int, int] | None, contract: Contract
) -> tuple[list[Finding], dict[str, Any]]:
    """Return the findings, and the fields that are well formed enough to check their values."""
    if not isinstance(target, Mapping):
        return [_malformed(f"a target is a {type(target).__name__}, not a dict")], {}
    findings: list[Finding] = []
    usable: dict[str, Any] = {}
    for key in (*contract.required, *contract.optional):
        if key not in target:
            if key in contract.required:
                held = ", ".join(map(str, target)) or "nothing"
                findings.append(_malformed(f'a target has no "{key}"; it holds {held}'))
        elif key == "labels" and _is_placeholder(target[key], usable.get("boxes"), contract):
            continue
        elif problem := _form_problem(key, target[key], contract):
            findings.append(_malformed(problem))
        else:
            usable[key] = target[key]
    if "boxes" not in usable:
        return findings, {}
    findings += _check_pairing(usable, size_hw)
    return findings, usable


def _is_placeholder(labels: Any, boxes: Any, contract: Contract) -> bool:
    """Whether these are labels in a table, which the model never reads as there are no boxes."""
    rows = contract.background_label_rows
    if boxes is None or boxes.shape[0] or rows is None or len(getattr(labels, "shape", ())) != 2:
        return False
    return labels.shape[0] <= rows and not (contract.torchvision and dtype_name(labels) != "int64")


def _form_problem(key: str, value: Any, contract: Contract) -> str | None:
    if not hasattr(value, "is_cuda" if contract.torchvision else "shape"):
        return f'"{key}" is a {type(value).__name__}, not a tensor'
    shape = tuple(value.shape)
    if len(shape) != _DIMENSIONS[key] or (key == "boxes" and shape[1] != 4):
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
