"""Error messages about targets and annotations."""

from dataclasses import replace
from functools import partial

from detsan.crashlogs.signatures.frameworks import STRIDE
from detsan.crashlogs.signatures.images import CHANNELS
from detsan.crashlogs.signatures.signature import (
    Cause,
    Role,
    Signature,
    with_one_cause,
)

_STACKED = Cause(
    "target-malformed",
    "images or targets of different sizes were stacked, as the default collate_fn does",
    why="Images have different numbers of objects, so a batch must be a list.",
    help="Pass collate_fn=lambda batch: tuple(zip(*batch)) to the DataLoader. For a model that "
    "takes one tensor, also resize or pad the images to one size.",
)
_STACKED_BY_A_LOADER = (
    replace(_STACKED, proves=True, while_loading=True),
    replace(_STACKED, in_traceback=("collate",), if_pasted=True),
)
_REVERSED = Cause(
    "box-format",
    "the box ($left, $top, $right, $bottom) is reversed: it ends before it starts",
    when=lambda left, top, right, bottom: right < left or bottom < top,
    is_final=True,
    in_dataset=True,
    why="This happens when x, y, width, height are read as corners, or when a flip does not "
    "swap the corners.",
    help="Convert the boxes to the format that this code is told to expect. If only a few are "
    "reversed, put their corners in order. Dropping them would lose real objects.",
)
FLAT_OR_REVERSED = (
    _REVERSED,
    Cause(
        "box-degenerate",
        "the box ($left, $top, $right, $bottom) has zero width or height",
        in_dataset=True,
    ),
)
_PIXELS = Cause(
    "box-units",
    "boxes are in pixels where 0 to 1 is expected",
    in_dataset=True,
    why="The YOLO format gives each box as fractions of its image's size.",
    help="Divide x and width by the image's width, and y and height by its height.",
)
_OUTSIDE = Cause(
    "box-outside-image",
    "a box extends outside the image",
    in_dataset=True,
    why="This loader takes only coordinates inside the image.",
    help="Draw the box on its image. If it fits its object, clip it. If not, the annotation has "
    "another image size or box format.",
)
NO_OBJECTS = Cause(
    "annotation-missing",
    "the loader found no usable objects",
    in_dataset=True,
    why="It found no annotation files, or rejected everything in them.",
    help="Check where the loader looks for annotations, and their format. Then delete any "
    ".cache file that it wrote beside them.",
)
NO_DETECTIONS = Cause(
    "no-detections",
    "the model detected nothing, and the evaluation needs at least one detection",
    help="Skip the evaluation when there are no detections, and report an AP of 0. If there are "
    "still none after more training, look at the loss and at the score threshold.",
)
_IN_DATASET_CODE = ("mmdet|mmengine|mmcv|sampler|dataset",)
_NOT_RELATIVE = "non-normalized or out of bounds coordinate"
_CLASS_NAMES = Cause(
    "class-name-variant",
    "the class names in the config and the annotations differ",
    in_dataset=True,
    why="The dataset keeps only images that have one of its classes, which are COCO's by default.",
    help="Give each dataset in the config the annotations' class names, spelled the same: "
    "metainfo=dict(classes=...) in MMDetection 3, and classes=... in 2.",
)
_YOLO_LABEL = Cause(
    "label-out-of-range",
    "a label is too large for the declared classes, or the label cache is stale",
    in_dataset=True,
    why="YOLO labels count from 0, so the highest is nc - 1.",
    help="List every class in the data file, or number the labels from 0. Then delete the "
    "labels' .cache file.",
)
_LOG_OF_A_SIZE = r"log\(.*(?:width|height|(?:\b|_)(?:w|h|wh)s?\b)"

_malformed = partial(with_one_cause, "target-malformed")


def _dataset_defect(rule: str, message: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause(rule, message, in_dataset=True))


SIGNATURES = [
    Signature(
        ["positive height and width. Found inva... box [{left}, {top}, {right}, {bottom}]"],
        *FLAT_OR_REVERSED,
    ),
    with_one_cause(
        "box-degenerate",
        "a box is flat or reversed",
        "Print the box. If it ends before it starts, convert the boxes to the expected format. "
        "Drop it only if its width or height is zero.",
        "boxes should have positive height and width",
        "is less than or equal to ..._min for bbox",
        in_dataset=True,
    ),
    Signature(
        ["RuntimeWarning: divide by zero encountered in log"],
        Cause(
            "box-degenerate",
            "a box has zero width or height, so the logarithm of its size is infinite",
            at_line=_LOG_OF_A_SIZE,
            in_dataset=True,
        ),
        role=Role.WARNING,
    ),
    Signature(
        ["RuntimeWarning: invalid value encountered in log"],
        replace(
            _REVERSED,
            message="a box has a negative width or height, so the logarithm of its size is NaN",
            when=None,
            at_line=_LOG_OF_A_SIZE,
        ),
        role=Role.WARNING,
    ),
    Signature(
        [_NOT_RELATIVE + "s [...{value}"],
        replace(_PIXELS, when=lambda value: value > 3),
        _OUTSIDE,
        role=Role.WARNING,
    ),
    Signature([_NOT_RELATIVE], _PIXELS, _OUTSIDE, role=Role.WARNING),
    Signature(
        ["ignoring corrupt image/label: Label class"],
        replace(_YOLO_LABEL, message="images with invalid labels were skipped"),
        role=Role.WARNING,
    ),
    Signature(
        [
            "not enough values to unpack (expected {}, got 0)",
            "No labels found in ",
            "No labels in ",
        ],
        replace(_PIXELS, in_log=_NOT_RELATIVE, in_traceback=("label",)),
        replace(NO_OBJECTS, in_traceback=("get_labels|cache",)),
    ),
    Signature(
        ["for bbox ... to be in the range [0.0, 1.0], got {value}"],
        replace(
            _OUTSIDE,
            message="a box reaches $value of the image's size, which is within rounding",
            when=lambda value: -0.01 < value < 1.01,
            is_final=True,
            help="Clip the boxes to the image first, or pass clip=True to BboxParams.",
        ),
        replace(
            _OUTSIDE,
            message="a box reaches $value of the image's size",
            when=lambda value: -0.5 < value < 1.1,
            is_final=True,
        ),
        replace(_PIXELS, when=lambda value: value > 3),
        Cause(
            "box-format",
            "boxes are not in the declared format",
            in_dataset=True,
            why="A box reaches far outside its image, as when corners are read as a size.",
            help="Set BboxParams' format to that of your boxes: pascal_voc for corners, coco for "
            "a corner and a size, or yolo. Clipping would only hide this.",
        ),
        _OUTSIDE,
    ),
    with_one_cause(
        "sample-not-tensor",
        "the boxes are a list or an array",
        "Convert them with torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4).",
        "Expected target boxes to be of type Tensor",
    ),
    _malformed(
        "boxes have the wrong shape; an image with no objects needs shape (0, 4)",
        "Build them with torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4).",
        "Expected target boxes to be",
    ),
    with_one_cause(
        "target-empty",
        "an image has no objects, and this matcher refuses such an image",
        "Leave those images out of the dataset, and keep crops from removing every box. "
        "torchvision takes them since version 0.6.",
        "No ground-truth boxes available for one of the images",
        "ValueError: No gt or bboxes",
        why="It raises for any empty set of boxes, whatever its shape.",
    ),
    _malformed(
        "a target is missing a key that the model needs",
        "Return that key in every target. With only boxes, use a model such as Faster R-CNN.",
        "Every element of targets should have a",
    ),
    _malformed(
        "an image is not a tensor of shape (C, H, W)",
        "Pass a list of images, each with its channels first and with no batch axis.",
        "images is expected to be a list of 3d tensors",
    ),
    _malformed(
        "boxes are not floats",
        "Build them with dtype=torch.float32.",
        "target boxes must of float type",
    ),
    _malformed(
        "RoIs are missing their first column, the batch index",
        "Pass rows of (batch index, x1, y1, x2, y2), or a list with one (N, 4) tensor per image.",
        "boxes tensor shape is not correct as Tensor[K, 5]",
    ),
    Signature(
        ["equal size, but got [{a}, {}, {}] at entry {} and [{b}, {}, {}] at entry"],
        replace(CHANNELS, when=lambda a, b: {a, b} in ({1, 3}, {3, 4})),
        *_STACKED_BY_A_LOADER,
    ),
    Signature(
        ["stack expects each tensor to be equal size", "each element in list of batch should be"],
        *_STACKED_BY_A_LOADER,
    ),
    _malformed(
        "labels are not int64",
        "Build them with dtype=torch.int64, also for an image with no objects.",
        "target labels must of int64 type",
    ),
    Signature(
        ["expected scalar type Long but found", "Expected object of scalar type Long but got"],
        Cause(
            "target-malformed",
            "labels are not int64",
            in_traceback=("nll_loss|cross_entropy|label|gather|scatter",),
            if_pasted=True,
            help="Build them with dtype=torch.int64, also for an image with no objects.",
        ),
    ),
    with_one_cause(
        "image-range",
        "images are integers, not floats from 0 to 1",
        "Convert the images with .float() / 255, or with ToDtype(torch.float32, scale=True).",
        "Expected input images to be of floating type",
    ),
    Signature(["Label class {} exceeds"], _YOLO_LABEL),
    with_one_cause(
        "label-out-of-range",
        "a label is too large for the declared classes",
        "Number category_id from 0, and list every class in the dataset's thing_classes.",
        "Got an invalid category_id=",
        why="Detectron2's labels count from 0, and the background has none.",
        in_dataset=True,
    ),
    _dataset_defect(
        "id-duplicate", "two annotations have the same id", "Annotation ids in ... are not unique"
    ),
    Signature(["AssertionError: No valid data found in"], NO_OBJECTS),
    Signature(
        ["Box and segment counts should be equal"],
        Cause("annotation-mixed", "box rows and polygon rows are mixed", in_dataset=True),
        role=Role.WARNING,
    ),
    Signature(
        [
            "tensors must match except in dimension {}. Expected size {a} but got size {b}",
            "tensors must match except in dimension {}. Got {a} and {b}",
        ],
        Cause(
            "annotation-mixed",
            "a segmentation task was given boxes, not polygons",
            when=lambda a, b: 0 in (a, b),
            why="The loss joins each object's class with its polygon, and there are no polygons.",
            help="Export polygons for every object, or train a detection model.",
            is_final=True,
            in_dataset=True,
        ),
        replace(STRIDE, when=lambda a, b: abs(a - b) == 1),
    ),
    Signature(
        ["need at least one array to concatenate"],
        replace(_CLASS_NAMES, in_traceback=_IN_DATASET_CODE),
        replace(NO_OBJECTS, in_traceback=_IN_DATASET_CODE),
    ),
    Signature(
        ["SizeMismatchError: ...got ({a}, {b}), expect ({c}, {d})"],
        Cause(
            "image-orientation",
            "width and height are swapped, as happens with an EXIF rotation",
            when=lambda a, b, c, d: (a, b) == (d, c),
            in_dataset=True,
            why="Detectron2 applies the rotation, and the annotation has the size without it. A "
            "converter may also have swapped the two.",
            help="Draw the boxes on the image as it is loaded. If they fit, swap width and height "
            "in the annotation. If not, remove the image's orientation tag.",
        ),
        Cause("image-size-mismatch", "an image is not of the declared size", in_dataset=True),
    ),
    with_one_cause(
        "id-dangling",
        "the detections have image ids that are not in the annotations, or that are tensors",
        "Give each detection its image's id from the file that it is scored against, as a plain "
        "int. In a torchvision dataset, set target['image_id'] to an int.",
        "Results do not correspond to current coco set",
        why="pycocotools compares the two sets of ids before it scores anything.",
    ),
    _dataset_defect(
        "polygon-degenerate",
        "a polygon has fewer than three points",
        "Argument 'bb' has incorrect type",
        "Exception: input type is not supported",
        "Cannot create a polygon from {} coordinates",
        "assert len(polygon) % 2 == 0",
        "COCOAPI does not support empty polygons",
    ),
    with_one_cause(
        "annotation-missing",
        "an annotation is missing a field that evaluation needs",
        "Give every annotation an area, and iscrowd: 0 unless it is a crowd.",
        "KeyError: 'area'",
        "KeyError: 'iscrowd'",
        why="COCO loaders and evaluation read both fields of every annotation.",
        in_dataset=True,
    ),
    Signature(
        ["IndexError: list index out of range"],
        Cause(
            "polygon-degenerate",
            "an object's segmentation is empty",
            in_traceback=("frPyObjects",),
            why="pycocotools reads the first polygon of each object.",
            help="Export a polygon for every object. If the dataset has only boxes, train and "
            "score without masks.",
            is_final=True,
            in_dataset=True,
        ),
        Cause(
            "non-finite-value",
            "the loss was NaN, so the model detected nothing",
            in_traceback=("loadRes",),
            loss="non-finite",
            help="Find the first step whose loss is NaN. The evaluator only fails after it.",
        ),
        replace(NO_DETECTIONS, in_traceback=("loadRes",)),
        replace(NO_DETECTIONS, at_line=r" in anns\[0\]"),
    ),
    Signature(
        ["(AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = -1.000"],
        Cause(
            "annotation-missing",
            "evaluation found no usable ground truth",
            # pycocotools also prints this line when the limit on detections is not 100.
            not_in_log="area=   all | maxDets={} ] = 0.",
            in_dataset=True,
            why="pycocotools prints -1 when it has no object to score against.",
            help="Check that the validation file has annotations, with an area and iscrowd: 0, "
            "for the category ids that are scored.",
        ),
        role=Role.WARNING,
    ),
]
