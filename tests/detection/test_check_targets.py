import numpy as np
import pytest
import torch
from PIL import Image

import detsan

IMAGE = np.full((3, 100, 200), 0.5, np.float32)
BOXES = [[10, 20, 50, 60], [120, 10, 180, 90], [60, 50, 100, 70]]
RELATIVE = [[0.2, 0.4, 0.2, 0.4], [0.7, 0.5, 0.3, 0.8]]


def masks_of(boxes, dtype=np.uint8):
    masks = np.zeros((len(boxes), 100, 200), dtype)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    return masks


def check(image=IMAGE, options=None, **fields):
    """The findings for a batch whose second sample has these fields."""
    options = {"num_classes": 3, **(options or {})}
    boxes = RELATIVE if options.get("box_format") == "cxcywh" else BOXES
    findings = detsan.check_targets(
        [IMAGE, image], [{"boxes": boxes}, {"boxes": BOXES} | fields], **options
    )
    assert all([sample.index for sample in finding.samples] == [1] for finding in findings)
    return [f"{finding.severity}[{finding.rule}]" for finding in findings]


YOLO = {"box_format": "cxcywh", "relative": True}
SIZES = [[left, top, right - left, bottom - top] for left, top, right, bottom in BOXES]

# The finding, the fault, and its near miss.
RULES = [
    ("error[box-degenerate]", {"boxes": [[9, 9, 9, 20]]}, {"boxes": [[9, 9, 9.1, 20]]}),
    ("error[box-not-finite]", {"boxes": [[9, 9, np.nan, 20]]}, {"boxes": []}),
    ("warning[box-outside-image]", {"boxes": [[9, 9, 20, 110]]}, {"boxes": [[0, 0, 200, 100]]}),
    ("note[box-outside-image]", {"boxes": [[9, 9, 20, 101]]}, {"boxes": [[9, 9, 20, 100.001]]}),
    ("warning[box-units]", {"boxes": [[0.1, 0.1, 0.5, 0.9]]}, {"boxes": [[0, 0, 1, 1]]}),
    ("warning[box-units]", {"boxes": BOXES, "options": YOLO}, {"boxes": RELATIVE, "options": YOLO}),
    (
        "warning[box-center-on-edge]",
        {"boxes": [[1.0, 0.5, 0.1, 0.1]], "options": YOLO},
        {"boxes": [[0.99, 0.5, 0.02, 0.1]], "options": YOLO},
    ),
    (
        "warning[box-duplicate]",
        {"boxes": BOXES[:1] * 2, "labels": [1, 1]},
        {"boxes": BOXES[:1] * 2, "labels": [1, 2]},
    ),
    ("error[label-out-of-range]", {"labels": [0, 1, 3]}, {"labels": [0, 1, 2]}),
    (
        "warning[label-is-background]",
        {"labels": [0, 1, 2], "options": {"background": True}},
        {"labels": [1, 1, 2], "options": {"background": True}},
    ),
    ("error[target-count-mismatch]", {"labels": [1, 1]}, {"keypoints": np.ones((3, 5, 3))}),
    ("error[target-malformed]", {"boxes": np.zeros(0)}, {"boxes": np.zeros((0, 4))}),
    ("error[target-malformed]", {"boxes": [[1, 2, 3, 4], [1, 2]]}, {"note": "anything"}),
    (
        "warning[mask-not-binary]",
        {"masks": masks_of(BOXES) / 255},
        {"masks": masks_of(BOXES, float)},
    ),
    (
        "warning[mask-empty]",
        {"masks": masks_of([*BOXES[:2], [0] * 4])},
        {"masks": masks_of(BOXES, bool)},
    ),
    ("warning[mask-size-mismatch]", {"masks": masks_of(BOXES)[:, :50]}, {"masks": masks_of(BOXES)}),
    (
        "warning[mask-box-mismatch]",
        {"masks": masks_of(BOXES[::-1])},
        {"masks": np.roll(masks_of(BOXES), 2, axis=2)},
    ),
    ("warning[image-range]", {"image": IMAGE * 255}, {"image": (IMAGE * 255).astype(np.uint8)}),
    ("warning[image-range]", {"image": IMAGE * np.nan}, {"image": IMAGE * 0}),
]


@pytest.mark.parametrize(("expected", "fault", "near_miss"), RULES)
def test_rules(expected, fault, near_miss):
    assert check(**fault) == [expected]
    assert check(**near_miss) == []


def test_a_wrong_format_is_one_finding_and_not_its_symptoms():
    (by_masks,) = detsan.check_targets([IMAGE], [{"boxes": SIZES, "masks": masks_of(BOXES)}])
    assert (by_masks.rule, by_masks.certainty) == ("box-format", "proven")
    (by_fit,) = detsan.check_targets([IMAGE] * 2, [{"boxes": SIZES}] * 2)
    assert (by_fit.rule, by_fit.certainty) == ("box-format", "likely")
    assert not detsan.check_targets([IMAGE], [{"boxes": SIZES}], box_format="xywh")


@pytest.mark.parametrize(
    "images",
    [torch.rand(1, 3, 100, 200), [Image.new("RGB", (200, 100))], [np.zeros((100, 200, 3))]],
)
def test_images_of_any_kind(images):
    boxes = torch.tensor([[9.0, 9, 190, 150]], requires_grad=True)
    (finding,) = detsan.check_targets(images, [{"boxes": boxes}])
    assert finding.message == "box [9, 9, 190, 150] reaches 50 px past its 200 x 100 image"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": {"boxes": BOXES}}, "one dict per image"),
        ({"box_format": "yolo"}, "xyxy, xywh or cxcywh"),
        ({"images": ["a.jpg"]}, "list of images"),
    ],
)
def test_misuse(arguments, message):
    with pytest.raises(detsan.DetsanError, match=message):
        detsan.check_targets(**{"images": [IMAGE], "targets": [{"boxes": BOXES}]} | arguments)
