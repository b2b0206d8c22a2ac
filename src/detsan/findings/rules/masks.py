"""Rules about the shape of targets, and about masks."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "target-count-mismatch",
        "error",
        summary="The numbers of boxes, labels, masks or keypoints differ.",
        why=(
            "They are paired by position. With too few, the model reads past the end; with too "
            "many, it pairs boxes with the wrong ones."
        ),
        help="Filter boxes, labels and masks with the same index.",
        example='target = {"boxes": boxes[keep], "labels": labels[keep], "masks": masks}',
    ),
    Rule(
        "annotation-mixed",
        "warning",
        summary="One file has both box rows and polygon rows.",
        why=(
            "Trainers assume one kind of row in a whole file, so they misread the other rows or "
            "drop all masks."
        ),
        help="Export every object the same way.",
        example="0 0.50 0.50 0.20 0.30\n1 0.10 0.10 0.30 0.10 0.20 0.40",
        drops_data=True,
    ),
    Rule(
        "target-malformed",
        "error",
        summary="A target has a missing key, or the wrong shape or dtype.",
        why="The model rejects it, with an error that does not say which sample it was.",
        help=(
            "Pass float boxes of shape (N, 4), int64 labels of shape (N,) and masks of shape "
            "(N, H, W), also when N is 0."
        ),
        example="boxes = torch.tensor([])  # shape (0,); use torch.zeros(0, 4)",
    ),
    Rule(
        "mask-not-binary",
        "warning",
        summary="A mask holds values other than 0 and 1.",
        why=(
            "The mask loss treats the values as probabilities. Values above 1 make it unbounded; "
            "values below 1 are truncated to 0, so the head learns empty masks."
        ),
        help=(
            "Keep masks out of image transforms, resize them with nearest neighbour, and save "
            "them as PNG."
        ),
        example="masks = to_tensor(mask_image)  # divides the ones by 255",
        drops_data=True,
    ),
    Rule(
        "mask-merged",
        "warning",
        summary="One value of a mask file covers many separate blobs.",
        why="They would train as a single object, with one box around them all.",
        help=(
            "Say how to read the masks: --masks components makes each blob an object, --masks "
            "classes does that within each value, and --masks instances keeps each value whole."
        ),
        example="a black and white PNG of 40 cells",
        drops_data=True,
    ),
    Rule(
        "mask-empty",
        "warning",
        summary="An object's mask is empty.",
        why="The box says that an object is there and the mask says that none is.",
        help="Drop objects that a crop or a resize leaves without pixels.",
        example="masks = masks[:, :, 200:]  # one object was entirely in the removed part",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "mask-size-mismatch",
        "warning",
        summary="A mask and its image differ in size.",
        why=(
            "Masks are cropped with the image's box coordinates, so the model learns the wrong "
            "part of them."
        ),
        help="Apply every resize and crop of the image to its masks too.",
        example="image = resize(image, (400, 400))  # the masks are still 800 x 800",
        drops_data=True,
    ),
    Rule(
        "mask-box-mismatch",
        "warning",
        summary="A mask is not inside its box.",
        why="The mask head learns what is inside each box, which here is not the object.",
        help=(
            "Look for a transform that moved the masks but not the boxes, or the reverse, and "
            "for lists that are in different orders."
        ),
        example="image, masks = image.flip(-1), masks.flip(-1)  # the boxes stay",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "polygon-degenerate",
        "warning",
        summary="A polygon has fewer than three points, an odd number of coordinates, or no area.",
        why="pycocotools reads four numbers as a box and fails, or draws an empty mask.",
        help="Remove the polygon, or draw it again.",
        example='"segmentation": [[10, 10, 40, 30]]',
        drops_data=True,
    ),
)
