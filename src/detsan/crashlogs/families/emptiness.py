"""A tensor or a list of length 0, which may be the objects, the proposals or the detections."""

from dataclasses import replace

from detsan.crashlogs.families.family import Family
from detsan.crashlogs.signatures.data import NO_DETECTIONS, NO_OBJECTS
from detsan.crashlogs.signatures.numerics import NO_PROPOSALS
from detsan.crashlogs.signatures.signature import Cause

_DETECTIONS = r"\b(?:all_)?(?:det(?:s|ections?)?|pred\w*|scores|results?|sample_metrics|stats|BB)\b"
_OBJECTS = r"\bgt|_gt|target|truth|anno|box|label|iou|overlap|mask|polygon|match_quality"
_PROPOSALS = r"rel_codes|box_regression|proposals|\brois\b|bbox_pred"
_EVALUATES = r"eval|test|\bval|metric|nms|non_max|post_?process|predict|inference"

_NO_OBJECTS_HERE = Cause(
    "target-empty",
    "an image has no objects, and this line needs at least one",
    at_line=_OBJECTS,
    why="Such an image may be in the annotations, or a crop or a class filter may have emptied it.",
    help="Handle the empty case at this line, or leave such images out. If it fails at the first "
    "batch, check first that the labels are found and that their class names match.",
)

NOTHING_THERE = Family(
    [
        r"cannot reshape (?:tensor of 0 elements|array of size 0)",
        r"out of bounds for (?:dimension|axis)(?: \d+)? with size 0",
        r"on tensor with no elements|to have non-zero size|for input\.numel\(\) == 0",
        r"zero-size array to reduction|of an empty sequence|(?:arg|argument) is (?:an )?empty",
        r"non-empty (?:list of Tensors|TensorList)|There were no tensor arguments",
        r"need at least one array to (?:stack|concatenate)",
        r"not enough values to unpack \(expected \d+, got 0\)",
        r"Dimension out of range \(expected to be in range of \[-1, 0\], but got 1\)",
        r"The shape of the mask \[0\]",
    ],
    replace(NO_PROPOSALS, at_line=_PROPOSALS),
    replace(NO_DETECTIONS, at_line=_DETECTIONS, in_frame=_EVALUATES),
    replace(_NO_OBJECTS_HERE, while_loading=True),
    replace(
        _NO_OBJECTS_HERE,
        in_frame=r"loss|match|assign|target|encode|sampl|criterion|transform|collate",
    ),
)

_NO_COLUMNS = replace(
    _NO_OBJECTS_HERE,
    message="an image has no objects, so its boxes have shape (0,) and no columns",
    at_line=r"(?:box|target|anno|label|gt|truth)\w*(?:['\"]\])?\[(?::|\.\.\.) ?,",
    why="An empty list becomes an array with one axis. So does one box that is not in a list.",
    help="Reshape the boxes to (-1, 4), or to (-1, 5) if they hold the class. If it fails at the "
    "first batch, check that the labels are found and that their class names match.",
)

FAMILIES = [
    # The evidence for these is weaker than a signature's.
    Family(
        NOTHING_THERE.patterns,
        replace(NO_OBJECTS, in_frame=r"__init__|get_labels|anchor", at_line=r"label|cache|shapes"),
        replace(NO_DETECTIONS, at_line=r"sample_metrics|\bdets?\b|detections"),
        replace(_NO_OBJECTS_HERE, at_line=r"\bgt|target|truth|iou|overlap"),
    ),
    Family(r"cannot reshape tensor of 0 elements into shape \[0, -1, 4\]", NO_PROPOSALS),
    Family(
        r"too many indices for (?:tensor of dimension 1|array(?!: array is [2-9]))",
        replace(NO_DETECTIONS, at_line=_DETECTIONS + r"\["),
        _NO_COLUMNS,
    ),
    Family(
        r"'NoneType' object is not subscriptable",
        replace(
            _NO_OBJECTS_HERE,
            message="no image of a batch has an object, so there are no denoising queries",
            at_line=r"dn_meta\[",
            help="Skip the denoising outputs when dn_meta is None.",
        ),
        Cause(
            "annotation-missing",
            "an image's labels are None, as when its label file is not found",
            at_line=r"(?:targets?|labels?|boxes)\[",
            while_loading=True,
            in_dataset=True,
            why="Many loaders derive the label file's path from the image's, and go on without it.",
            help="Print the label path that the dataset builds, and compare it with the disk.",
        ),
    ),
]
