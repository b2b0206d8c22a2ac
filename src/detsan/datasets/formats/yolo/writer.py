"""Writes a dataset as data.yaml, images/SPLIT/ and labels/SPLIT/."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from detsan.datasets.folders import stem_of
from detsan.datasets.formats.editing.image_files import Replacement
from detsan.datasets.formats.editing.output import ConvertedCopy
from detsan.datasets.formats.yolo.images import eight_bit_replacement, exact_replacement
from detsan.datasets.formats.yolo.rows import are_refused, clip_polygon, format_number
from detsan.datasets.pixels import UnreadableImageError, read_pixels
from detsan.datasets.segmentation import Rle, box_outline, is_drawable, load_masks
from detsan.datasets.splits import UNSPLIT
from detsan.detection.arrays import Flags, Floats
from detsan.detection.boxes import from_xyxy
from detsan.errors import DetsanError
from detsan.findings import counted

_Point = tuple[int, int]

_BOX_TOLERANCE_PX = 1.0
_ABOUT_PATH = "# If you move this folder, update `path`, or remove it: only YOLOv5 needs it.\n"


def write_yolo(output: ConvertedCopy) -> None:
    dataset = output.dataset
    config: dict[str, object] = {"path": Path(os.path.abspath(output.root)).as_posix()}
    unfit = dict(_unfit_images(output))
    has_polygons = bool((dataset.objects.has_mask & ~dataset.objects.crowd).any())
    if has_polygons and output.skeletons:
        output.note_dataset(
            "leave out the masks", "a YOLO row holds a polygon or keypoints, not both"
        )
        has_polygons = False
    for split in dataset.splits:
        name = "train" if split == UNSPLIT and "train" not in dataset.splits else split
        for image in output.images_of(split):
            if reason := unfit.get(image) or (name == UNSPLIT and "it is in no split"):
                output.note_image(image, "leave out an image", reason)
                continue
            rows = [_row(output, row, has_polygons) for row in output.objects_of(image)]
            if len(dataset.objects_of(image)) and not any(rows):
                output.note_image(image, "leave out an image", "it would look like background")
                continue
            stem = stem_of(output.add_image(image, f"images/{name}", _replacement(output, image)))
            output.write(f"labels/{name}/{stem}.txt", "".join(rows).encode())
            config[name] = f"images/{name}"
    config["names"] = dict(enumerate(dataset.class_names))
    config |= _pose_settings(output)
    settings = yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    output.write("data.yaml", (_ABOUT_PATH + settings).encode())


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def _replacement(output: ConvertedCopy, image: int) -> Replacement | None:
    if not output.were_read[image]:
        return None
    source = output.dataset.image_path(image)
    return exact_replacement(source) or eight_bit_replacement(source)


def _unfit_images(output: ConvertedCopy) -> Iterator[tuple[int, str]]:
    """Yield the images whose objects could end up in the wrong place, since YOLO has no sizes."""
    for image in np.flatnonzero(np.isnan(output.size_hw).any(1)).tolist():
        yield image, "its size is not known"
    for defect in output.image_defects:
        for image in defect.rows.tolist():
            if defect.rule.endswith("size-mismatch") or (
                defect.rule == "image-orientation" and _is_annotated_as_stored(output, image)
            ):
                reason = f"{defect.describe(image)}, and YOLO declares no size"
                yield image, f"{reason}; --unsafe-fixes may keep it"


def _is_annotated_as_stored(output: ConvertedCopy, image: int) -> bool:
    try:
        upright_hw = read_pixels(output.dataset.image_path(image)).shape[:2]
    except UnreadableImageError:
        return False
    return upright_hw != tuple(output.size_hw[image])


def _row(output: ConvertedCopy, row: int, as_polygon: bool) -> str:
    """Return an object's line, or "" if it is left out."""
    objects = output.dataset.objects
    size_xy, box = output.size_xy(row), output.pixels_xyxy[row]
    if objects.crowd[row]:
        output.note_object(row, "leave out a crowd", "YOLO has none, so it becomes background")
        return ""
    if objects.difficult[row]:
        output.note_object(row, "drop the flag difficult", "YOLO has none, so the object is scored")
    values = from_xyxy(box / np.tile(size_xy, 2), "cxcywh")
    if as_polygon:
        if not len(values := clip_polygon(_outline(output, row) / size_xy).ravel()):
            output.note_object(row, "leave out an object", "its outline is not in its image")
            return ""
        points = values.reshape(-1, 2) * size_xy
        if np.abs(np.r_[points.min(0), points.max(0)] - box).max() > _BOX_TOLERANCE_PX:
            output.note_object(row, "take a box from its mask", "a YOLO row holds only one of them")
    words = [str(objects.label[row]), *map(format_number, values), *_keypoint_words(output, row)]
    return " ".join(words) + "\n"


def _outline(output: ConvertedCopy, row: int) -> Floats:
    dataset = output.dataset
    try:
        mask = output.mask_of(row)
        if isinstance(mask, Rle):
            outlines = trace(
                load_masks(dataset, [row], output.size_hw[dataset.objects.image[row]])[0]
            )
        else:
            outlines = [np.reshape(p, (-1, 2)) for p in filter(is_drawable, mask or [])]
    except (ValueError, DetsanError):
        mask, outlines = None, []
    if not outlines:
        output.note_object(row, "write a box as a polygon", "it has no usable mask, but others do")
        return np.reshape(box_outline(output.pixels_xyxy[row]), (-1, 2))
    if len(outlines) > 1:
        reason = f"a YOLO row holds one polygon, and this mask has {len(outlines)} parts or holes"
        output.note_object(row, "join a mask's outlines with thin lines", reason)
    elif isinstance(mask, Rle):
        output.note_object(row, "write a mask as a polygon", "YOLO has no masks of pixels")
    return join(outlines)


def _pose_settings(output: ConvertedCopy) -> dict[str, object]:
    """Return data.yaml's keypoint settings. Classes with fewer keypoints get unlabeled ones."""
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
        settings["kpt_names"] = {n: given + padding[len(given) :] for n, given in names.items()}
    return settings


def _keypoint_words(output: ConvertedCopy, row: int) -> list[str]:
    keypoints = output.keypoints_of(row)
    if not output.skeletons:
        return []
    points = np.zeros((_keypoint_count(output), 3))
    points[: len(keypoints)] = keypoints / [*output.size_xy(row), 1]
    if (outside := are_refused(points)).any():
        reason = f"{counted(int(outside.sum()), 'keypoint')} outside the image, where YOLO has none"
        output.note_object(row, "mark keypoints as unlabeled", f"it has {reason}")
        points[outside] = 0
    return [
        word
        for x, y, visibility in points.tolist()
        for word in (format_number(x), format_number(y), f"{visibility:.0f}")
    ]


def _keypoint_count(output: ConvertedCopy) -> int:
    return max(skeleton.count for skeleton in output.skeletons.values())


def _flip_order(output: ConvertedCopy, count: int) -> list[int]:
    """Return the order that all classes agree on, or an empty list."""
    orders = {skeleton.mirrored_by_names() for skeleton in output.skeletons.values()}
    padded = {(*order, *range(len(order), count)) for order in orders}
    return list(padded.pop()) if all(orders) and len(padded) == 1 else []


def trace(mask: Flags) -> list[Floats]:
    """Return the (N, 2) corners of every outline and hole, along the edges of the pixels."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return []
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    onward: dict[_Point, list[_Point]] = defaultdict(list)
    # Each side of a pixel that faces background is a step, clockwise around the pixel.
    corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
    for side, (shift, axis) in enumerate([(1, 0), (-1, 1), (-1, 0), (1, 1)]):
        (x0, y0), (x1, y1) = corners[side : side + 2]
        for y, x in np.argwhere(padded & ~np.roll(padded, shift, axis)).tolist():
            onward[x + x0, y + y0].append((x + x1, y + y1))
    outlines = []
    for start in list(onward):
        point, path = start, []
        while onward[point]:
            path.append(point := onward[point].pop())
        if path:
            points = np.array(path, float)
            turns = (np.roll(points, 1, 0) + np.roll(points, -1, 0) != 2 * points).any(1)
            outlines.append(points[turns] + (columns[0] - 1, rows[0] - 1))
    return outlines


def join(outlines: Sequence[Floats]) -> Floats:
    """Connect outlines by lines that are walked there and back, and so enclose nothing."""
    joined = outlines[0]
    for outline in outlines[1:]:
        near = int(np.abs(joined - outline.mean(0)).sum(1).argmin())
        start = int(np.abs(outline - joined[near]).sum(1).argmin())
        detour = [outline[start:], outline[: start + 1]]
        joined = np.concatenate([joined[: near + 1], *detour, joined[near:]])
    return joined
