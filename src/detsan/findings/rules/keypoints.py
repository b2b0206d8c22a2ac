"""Rules about keypoints."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "keypoint-not-finite",
        "warning",
        summary="A visible keypoint has a NaN or infinite coordinate.",
        why="The keypoint loss becomes NaN, or silently leaves the keypoint out.",
        help="Give a missing keypoint the coordinates 0, 0 and the visibility 0.",
        example="keypoints = [[[nan, 14, 2], [30, 18, 2]]]  # x, y, visibility",
    ),
    Rule(
        "keypoint-units",
        "error",
        summary="Keypoints are in pixels, where 0..1 is expected.",
        why="A loader skips the image, or the model learns points far outside it.",
        help="Divide each x by the image's width, and each y by its height.",
        example="0 0.3 0.3 0.2 0.2 30 24 2 35 28 2",
    ),
    Rule(
        "keypoint-outside-image",
        "warning",
        summary="A keypoint lies outside its image.",
        why="A loader skips the image, even if the keypoint is marked as not labeled.",
        help="Give a missing keypoint the coordinates 0, 0 and the visibility 0.",
        example="0 0.3 0.3 0.2 0.2 -1 -1 0 0.35 0.35 2",
    ),
    Rule(
        "keypoint-box-mismatch",
        "warning",
        summary="All of an object's visible keypoints lie far outside its box.",
        why="The model looks for keypoints near the box, so it cannot learn these.",
        help="Give the keypoints the same units, order and geometric transforms as the boxes.",
        example="boxes = flip(boxes)  # and the keypoints stay where they were",
    ),
)
