"""Writes a dataset as data.yaml, images/SPLIT/ and labels/SPLIT/."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from detsan.datasets import load_masks, read_pixels
from detsan.datasets.fix.conversion.outlines import join, trace
from detsan.datasets.fix.conversion.output import Output
from detsan.datasets.fix.conversion.yolo_pose import keypoint_words, pose_settings
from detsan.datasets.fix.formats.yolo.rows import format_number
from detsan.datasets.fix.geometry import clip_polygon, from_xyxy
from detsan.datasets.folders import stem_of
from detsan.datasets.pixels import UnreadableImageError
from detsan.datasets.run_lengths import Rle
from detsan.datasets.segmentation import is_drawable
from detsan.datasets.splits import UNSPLIT
from detsan.detection.targets.objects import Floats
from detsan.errors import DetsanError

_BOX_TOLERANCE_PX = 1.0
_ABOUT_PATH = "# If you move this folder, update `path`, or remove it: only YOLOv5 needs it.\n"


def write_yolo(output: Output) -> None:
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
            stem = stem_of(output.add_image(image, f"images/{name}", for_ultralytics=True))
            output.write(f"labels/{name}/{stem}.txt", "".join(rows).encode())
            config[name] = f"images/{name}"
    config["names"] = dict(enumerate(dataset.class_names))
    config |= pose_settings(output)
    settings = yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)
    output.write("data.yaml", (_ABOUT_PATH + settings).encode())


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def _unfit_images(output: Output) -> Iterator[tuple[int, str]]:
    """Yield the images whose objects could end up in the wrong place, since YOLO has no sizes."""
    for image in np.flatnonzero(np.isnan(output.size_hw).any(1)).tolist():
        yield image, "its size is not known"
    for fault in output.inspection.faults:
        rule = fault.defect.rule if fault.table == "images" else ""
        for image in fault.defect.rows.tolist():
            if rule.endswith("size-mismatch") or (
                rule == "image-orientation" and _is_annotated_as_stored(output, image)
            ):
                reason = f"{fault.defect.describe(image)}, and YOLO declares no size"
                yield image, f"{reason}; --unsafe-fixes may keep it"


def _is_annotated_as_stored(output: Output, image: int) -> bool:
    try:
        upright_hw = read_pixels(output.dataset.image_path(image)).shape[:2]
    except UnreadableImageError:
        return False
    return upright_hw != tuple(output.size_hw[image])


def _row(output: Output, row: int, as_polygon: bool) -> str:
    """Return an object's line, or "" if it is left out."""
    objects = output.dataset.objects
    size_xy, box = output.size_hw[objects.image[row], ::-1], output.pixels_xyxy[row]
    if objects.crowd[row]:
        output.note_object(row, "leave out a crowd", "YOLO has none, so it becomes background")
        return ""
    if objects.difficult[row]:
        output.note_object(row, "drop the flag difficult", "YOLO has none, so the object is scored")
    values = from_xyxy((box / np.tile(size_xy, 2))[None], "cxcywh")[0]
    if as_polygon:
        if not len(values := clip_polygon(_outline(output, row) / size_xy).ravel()):
            output.note_object(row, "leave out an object", "its outline is not in its image")
            return ""
        points = values.reshape(-1, 2) * size_xy
        if np.abs(np.r_[points.min(0), points.max(0)] - box).max() > _BOX_TOLERANCE_PX:
            output.note_object(row, "take a box from its mask", "a YOLO row holds only one of them")
    words = [str(objects.label[row]), *map(format_number, values), *keypoint_words(output, row)]
    return " ".join(words) + "\n"


def _outline(output: Output, row: int) -> Floats:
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
        return np.asarray(output.pixels_xyxy[row].take([[0, 1], [2, 1], [2, 3], [0, 3]]))
    if len(outlines) > 1:
        reason = f"a YOLO row holds one polygon, and this mask has {len(outlines)} parts or holes"
        output.note_object(row, "join a mask's outlines with thin lines", reason)
    elif isinstance(mask, Rle):
        output.note_object(row, "write a mask as a polygon", "YOLO has no masks of pixels")
    return join(outlines)
