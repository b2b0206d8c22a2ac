"""Rules about boxes."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "box-degenerate",
        "error",
        summary="A box's width or height is zero or less.",
        why=(
            "Detectors regress the logarithm of a box's size, which is infinite or NaN here. "
            "torchvision rejects such a box; most other code trains on it until the loss is NaN."
        ),
        help=(
            "Drop the box, with its label and mask, after the last crop: torchvision's "
            "SanitizeBoundingBoxes does that. A box made from a mask needs max + 1 for its right "
            "and bottom edges."
        ),
        example="boxes = [[40, 10, 40, 30]]  # xyxy, and x2 == x1",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-not-finite",
        "error",
        summary="A box has a NaN or infinite coordinate.",
        why=(
            "NaN fails every comparison, so it passes torchvision's own box check. It then "
            "makes the loss NaN, and can crash roi_align."
        ),
        help="Look for a blank cell in the annotations, or a division by an image size of zero.",
        example="boxes = [[12, 8, nan, 30]]",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-outside-image",
        "warning",
        summary="A box extends outside its image.",
        why=(
            "The model learns to predict an object where there are no pixels. It usually "
            "means that the image was resized or cropped and its boxes were not."
        ),
        help="Apply the image's geometric transforms to the boxes too, then clip them to it.",
        example="image = resize(image, (240, 320))  # the boxes are still for 480 x 640",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-units",
        "warning",
        summary="Boxes are in pixels where 0..1 is expected, or the reverse.",
        why=(
            "Every object is then inside the first pixel, or far outside the image. Training "
            "runs, and learns nothing."
        ),
        help="Multiply by the image's width and height to get pixels; divide to get 0..1.",
        example="boxes = [[0.1, 0.2, 0.4, 0.6]]  # to a model that takes pixels",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-format",
        "warning",
        summary="Boxes have corners where a width and height are expected, or the reverse.",
        why=(
            "Each box then covers the wrong part of the image. Many stay valid, so no error is "
            "raised."
        ),
        help=(
            "Convert them once, where they are read: torchvision.ops.box_convert(boxes, in_fmt, "
            "out_fmt)."
        ),
        example=(
            'boxes = [a["bbox"] for a in annotations]  # COCO has x, y, w, h; torchvision takes '
            "corners"
        ),
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-center-on-edge",
        "warning",
        summary="A relative box centre is 1 or more, or 0 or less.",
        why=(
            "A grid detector finds a box's cell as int(centre * grid). A centre of 1 gives a "
            "cell that does not exist, and a flip turns a centre of 0 into 1."
        ),
        help=(
            "Clip the box to the image and recompute its centre, or clamp cell indices to grid - 1."
        ),
        example="0 1.000 0.42 0.08 0.11  # class, cx, cy, w, h",
        drops_data=True,
        fast_path_may_skip=True,
    ),
    Rule(
        "box-duplicate",
        "warning",
        summary="The same object is annotated twice.",
        why=(
            "Non-maximum suppression leaves one detection, so the copy always counts as a miss, "
            "and the object has twice the weight in training."
        ),
        help="Remove one of the two. Look for an export that ran twice, or files that were merged.",
        example="0 0.5 0.5 0.2 0.3\n0 0.5 0.5 0.2 0.3",
        drops_data=True,
    ),
    Rule(
        "box-unmatched",
        "note",
        summary="No anchor fits these objects, or images get no proposals.",
        why=(
            "The model will predict little or nothing for these objects. This alone causes no "
            "NaN and no crash: if you see either, it has another cause."
        ),
        help=(
            "Choose anchor sizes and aspect ratios that cover your objects, as they are after "
            "resizing."
        ),
        example="AnchorGenerator(((128, 256, 512),))  # for objects 6 pixels wide",
    ),
)
