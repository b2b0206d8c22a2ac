"""The keypoints of a YOLO dataset: its settings in data.yaml, and the end of each row."""

import numpy as np

from detsan.datasets.fix.conversion.output import Output
from detsan.datasets.fix.formats.yolo.rows import format_number
from detsan.datasets.formats.yolo.keypoints import are_refused
from detsan.findings import counted


def pose_settings(output: Output) -> dict[str, object]:
    """All classes share one `kpt_shape`, so those with fewer keypoints get unlabeled ones."""
    if not (skeletons := output.skeletons):
        return {}
    count = _keypoint_count(output)
    settings: dict[str, object] = {"kpt_shape": [count, 3]}
    if any(skeleton.count < count for skeleton in skeletons.values()):
        reason = f"YOLO has one number of keypoints for all classes, so each has {count}"
        output.note_dataset("add unlabeled keypoints", reason)
    if any(skeleton.edges for skeleton in skeletons.values()):
        output.note_dataset("leave out the skeleton", "YOLO has no lines between keypoints")
    if order := _flip_order(output, count):
        settings["flip_idx"] = order
    else:
        reason = "the keypoints' names give no one order for mirrored images, so none is flipped"
        output.note_dataset("write no flip_idx", reason)
    if names := {label: list(s.names) for label, s in skeletons.items() if s.names}:
        padding = [f"unused_{number}" for number in range(count)]
        settings["kpt_names"] = {label: own + padding[len(own) :] for label, own in names.items()}
    return settings


def keypoint_words(output: Output, row: int) -> list[str]:
    own = output.keypoints_of(row)
    if not output.skeletons:
        return []
    points = np.zeros((_keypoint_count(output), 3))
    points[: len(own)] = own / [*output.size_hw[output.dataset.objects.image[row], ::-1], 1]
    if (outside := are_refused(points)).any():
        reason = f"{counted(int(outside.sum()), 'keypoint')} outside the image, where YOLO has none"
        output.note_object(row, "mark keypoints as unlabeled", f"it has {reason}")
        points[outside] = 0
    return [
        word
        for x, y, visibility in points.tolist()
        for word in (format_number(x), format_number(y), f"{visibility:.0f}")
    ]


def _keypoint_count(output: Output) -> int:
    return max(skeleton.count for skeleton in output.skeletons.values())


def _flip_order(output: Output, count: int) -> list[int]:
    """Return the order that all classes agree on, or an empty list."""
    orders = {skeleton.mirrored_by_names() for skeleton in output.skeletons.values()}
    padded = {(*order, *range(len(order), count)) for order in orders}
    return list(padded.pop()) if all(orders) and len(padded) == 1 else []
