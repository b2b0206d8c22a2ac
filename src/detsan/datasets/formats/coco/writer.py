"""Writes a dataset as annotations/instances_SPLIT.json and images/SPLIT/."""

from typing import Any

import msgspec
import numpy as np

from detsan.datasets.formats.editing.edits import rounded
from detsan.datasets.formats.editing.output import ConvertedCopy
from detsan.datasets.images.files import UnreadableImageError, opened_header
from detsan.datasets.segmentation import area_of
from detsan.datasets.table import name_annotation
from detsan.detection.boxes import from_xyxy

# The `loadRes` of pycocotools 2.0.9 and 2.0.10 fails on a file without `info`.
_HEAD = {"info": {"description": "Written by detsan fix"}, "licenses": []}


def write_coco(output: ConvertedCopy) -> None:
    """Write one file per split. The id of an image or an annotation is its row plus one."""
    dataset = output.dataset
    # Most trainers of COCO keep class 0 for the background.
    shift = int(dataset.category_ids[:1] == (0,))
    ids = [category + shift for category in dataset.category_ids]
    categories = [_category(output, label, number) for label, number in enumerate(ids)]
    skeletons = output.skeletons.values()
    if {s.flip_order for s in skeletons} - {(), *(s.mirrored_by_names() for s in skeletons)}:
        reason = "COCO has no place for it, and the keypoints' names do not show it"
        output.note_dataset("leave out flip_idx", reason)
    for split in dataset.splits:
        images, annotations = [], []
        for image in output.images_of(split):
            entry = {"id": image + 1, "file_name": output.add_image(image, f"images/{split}")}
            images.append(entry | _size(output, image))
            annotations += [_annotation(output, row, ids) for row in output.objects_of(image)]
        if images:
            document = _HEAD | {
                "images": images,
                "categories": categories,
                "annotations": annotations,
            }
            output.write(f"annotations/instances_{split}.json", msgspec.json.encode(document))


def note_special_images(output: ConvertedCopy) -> None:
    """List the TIFFs that the usual loaders cannot open. Changing them would lose their values."""
    for file, image in output.origins.items():
        if file.lower().endswith((".tif", ".tiff")) and output.were_read[image]:
            try:
                with opened_header(output.root / file):
                    pass
            except UnreadableImageError:
                reason = "Pillow cannot open it, so CocoDetection cannot; load it with tifffile"
                output.note_image(image, "keep all of a TIFF's bands and bits", reason)


def _category(output: ConvertedCopy, label: int, number: int) -> dict[str, Any]:
    category = {"id": number, "name": output.dataset.class_names[label]}
    if not (skeleton := output.skeletons.get(label)):
        return category
    names = skeleton.names or [f"keypoint_{n}" for n in range(skeleton.count)]
    return category | {"keypoints": names, "skeleton": skeleton.edges or []}


def _keypoints(output: ConvertedCopy, row: int) -> dict[str, Any]:
    points = output.keypoints_of(row)
    if not output.skeletons:
        return {}
    values = list(map(rounded, points.ravel().tolist()))
    return {"keypoints": values, "num_keypoints": int(np.count_nonzero(points[:, 2]))}


def _size(output: ConvertedCopy, image: int) -> dict[str, int]:
    """Keep a declared size even if it is wrong, so that the mismatch is not hidden."""
    declared = output.dataset.images.declared_size_hw[image]
    height, width = output.size_hw[image] if np.isnan(declared).any() else declared
    return {} if np.isnan(height) else {"width": round(width), "height": round(height)}


def _annotation(output: ConvertedCopy, row: int, ids: list[int]) -> dict[str, Any]:
    objects = output.dataset.objects
    box = [round(value, 4) for value in from_xyxy(output.pixels_xyxy[row], "xywh").tolist()]
    area = box[2] * box[3]
    try:
        if mask := output.mask_of(row):
            area = area_of(mask)
    except ValueError:
        mask = None
        output.note_object(row, "leave out a mask", "it cannot be read")
    if objects.difficult[row]:
        output.note_object(row, "drop the flag difficult", "COCO has none, so the object is scored")
    output.rows[name_annotation(row + 1, row)] = row
    return {
        "id": row + 1,
        "image_id": int(objects.image[row]) + 1,
        "category_id": ids[objects.label[row]],
        "bbox": box,
        "area": round(area, 4) if np.isfinite(area) else 0,
        "iscrowd": int(objects.crowd[row]),
        "segmentation": mask or [],
        **_keypoints(output, row),
    }
