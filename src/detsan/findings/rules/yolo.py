"""Rules about YOLO datasets that detsan reads, but Ultralytics refuses or reads only in part."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "dataset-config",
        "warning",
        summary="A data.yaml lacks a setting, or has one that Ultralytics refuses.",
        why="Ultralytics cannot start to train with this file.",
        help=(
            "Give `train` and `val`, and `names` for the classes 0, 1, 2 and so on. If you give "
            "`nc`, it must be the number of names."
        ),
        example="nc: 3\nnames: [cat, dog]",
    ),
    Rule(
        "annotation-unreachable",
        "warning",
        summary="A label file is not where Ultralytics looks for it.",
        why=(
            "Ultralytics only replaces the last /images/ in an image's path with /labels/, and "
            "its suffix with .txt. An image with no file there trains as background."
        ),
        help="Put the labels of images/train/a.jpg in labels/train/a.txt.",
        example="images/train/a.jpg, with annotations/train/a.txt",
    ),
    Rule(
        "annotation-comment",
        "warning",
        summary="A YOLO label file has a comment.",
        why="The format has no comments, so Ultralytics skips the whole image as corrupt.",
        help="Remove the # and the text after it.",
        example="0 0.5 0.5 0.2 0.2  # checked",
    ),
    Rule(
        "image-too-small",
        "warning",
        summary="An image of a YOLO dataset has a side of less than 10 pixels.",
        why="Ultralytics skips it as corrupt.",
        help="Enlarge the image, which does not change its labels, or remove it.",
        example="a tile of 640 x 8 pixels, from the edge of a larger image",
    ),
    Rule(
        "image-format",
        "warning",
        summary="An image of a YOLO dataset has a file format or a suffix that Ultralytics skips.",
        why="The image is not used in training or validation.",
        help="Save it as PNG, or give a JPEG file the suffix .jpg.",
        example="a.gif, b.ppm, c.pgm, d.jfif",
    ),
)
