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
        "keypoint-box-mismatch",
        "warning",
        summary="All of an object's visible keypoints lie far outside its box.",
        why="The model looks for keypoints near the box, so it cannot learn these.",
        help="Give the keypoints the same units, order and geometric transforms as the boxes.",
        example="boxes = flip(boxes)  # and the keypoints stay where they were",
    ),
)
