"""Error messages about images and annotations."""

from dataclasses import replace

from detsan.crashlogs.signatures.images import CHANNELS
from detsan.crashlogs.signatures.signature import Cause, Role, Signature, proven_while_loading

_IMAGE = ".jpg|.jpeg|.png|.tif|.bmp|.webp|.dcm"
_MISSING = Cause(
    "image-missing", "an image listed in the annotations does not exist", in_dataset=True
)
_UNREADABLE = Cause("image-unreadable", "an image file is truncated or corrupt", in_dataset=True)
_STACKED = Cause(
    "target-malformed",
    "images or targets of different sizes were stacked, as the default collate_fn does",
    why="Images have different numbers of objects, so a batch must be a list.",
    help="Pass collate_fn=lambda batch: tuple(zip(*batch)) to the DataLoader.",
)
_FORMAT = Cause(
    "box-format", "boxes have width and height where corners are expected", in_dataset=True
)
_DEGENERATE = Cause("box-degenerate", "a box has zero width or height", in_dataset=True)
_PIXELS = Cause("box-units", "boxes are in pixels where 0 to 1 is expected", in_dataset=True)
_OUTSIDE = Cause("box-outside-image", "a box extends outside the image", in_dataset=True)
_NO_OBJECTS = Cause("annotation-missing", "the loader found no usable objects", in_dataset=True)
_IN_DATASET_CODE = ("mmdet|mmengine|mmcv|sampler|dataset",)
_NOT_RELATIVE = "non-normalized or out of bounds coordinate"
_CLASS_NAMES = Cause(
    "class-name-variant",
    "the class names in the config and the annotations differ",
    in_dataset=True,
)


def _dataset_defect(rule: str, message: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause(rule, message, in_dataset=True))


def _tensor_defect(rule: str, message: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause(rule, message))


SIGNATURES = [
    Signature(
        ["positive height and width. Found inva... box [{left}, {top}, {right}, {bottom}]"],
        replace(_FORMAT, when=lambda left, top, right, bottom: right < left and bottom < top),
        _DEGENERATE,
        replace(_FORMAT, when=lambda left, top, right, bottom: right < left or bottom < top),
    ),
    Signature(
        [
            "boxes should have positive height and width",
            "is less than or equal to ..._min for bbox",
        ],
        _DEGENERATE,
        _FORMAT,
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
        Cause("label-out-of-range", "images with invalid labels were skipped", in_dataset=True),
        role=Role.WARNING,
    ),
    Signature(
        [
            "not enough values to unpack (expected {}, got 0)",
            "No labels found in ",
            "No labels in ",
        ],
        replace(_PIXELS, in_log=_NOT_RELATIVE, in_traceback=("label",)),
        replace(_NO_OBJECTS, in_traceback=("get_labels|cache",)),
    ),
    Signature(
        ["for bbox ... to be in the range [0.0, 1.0], got {value}"],
        Cause(
            "box-outside-image",
            "a box extends slightly outside the image",
            when=lambda value: -0.5 < value < 1.1,
            is_final=True,
            in_dataset=True,
        ),
        replace(_PIXELS, when=lambda value: value > 3),
        Cause("box-format", "boxes are not in the declared format", in_dataset=True),
        _OUTSIDE,
    ),
    _tensor_defect(
        "target-malformed",
        "boxes have the wrong shape; an image with no objects needs shape (0, 4)",
        "Expected target boxes to be",
        "No ground-truth boxes available for one of the images",
    ),
    _tensor_defect(
        "target-malformed",
        "a target is missing a key that the model needs",
        "Every element of targets should have a",
    ),
    _tensor_defect(
        "target-malformed",
        "an image is not a tensor of shape (C, H, W)",
        "images is expected to be a list of 3d tensors",
    ),
    Signature(
        [
            "too many indices for tensor of dimension 1",
            "too many indices for array",
            "cannot perform reduction function max on tensor with no elements",
            "max(): Expected reduction dim {} to have non-zero size",
        ],
        Cause(
            "target-malformed",
            "an image has no objects, but the code expects at least one",
            in_traceback=("boxes[|box[|ious.max|iou.max|overlaps.max|overlap.max",),
            in_dataset=True,
        ),
    ),
    _tensor_defect("target-malformed", "boxes are not floats", "target boxes must of float type"),
    _tensor_defect(
        "target-malformed",
        "RoIs are missing their first column, the batch index",
        "boxes tensor shape is not correct as Tensor[K, 5]",
    ),
    Signature(
        ["equal size, but got [{a}, {}, {}] at entry {} and [{b}, {}, {}] at entry"],
        replace(CHANNELS, when=lambda a, b: {a, b} in ({1, 3}, {3, 4})),
        *proven_while_loading(_STACKED),
    ),
    Signature(
        ["stack expects each tensor to be equal size", "each element in list of batch should be"],
        *proven_while_loading(_STACKED),
    ),
    _tensor_defect(
        "target-malformed",
        "labels are not int64",
        "target labels must of int64 type",
        "expected scalar type Long but found",
        "Expected object of scalar type Long but got",
    ),
    _tensor_defect(
        "image-range",
        "images are integers, not floats from 0 to 1",
        "Expected input images to be of floating type",
    ),
    _dataset_defect(
        "label-out-of-range",
        "a label is too large for the declared classes, or the label cache is stale",
        "Label class {} exceeds",
    ),
    _dataset_defect(
        "label-out-of-range",
        "a label is too large for the declared classes",
        "Got an invalid category_id=",
    ),
    _dataset_defect(
        "id-duplicate", "two annotations have the same id", "Annotation ids in ... are not unique"
    ),
    Signature(["AssertionError: No valid data found in"], _NO_OBJECTS),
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
            is_final=True,
            in_dataset=True,
        ),
        Cause(
            "model-config",
            "the image size is not a multiple of the largest stride",
            when=lambda a, b: abs(a - b) == 1,
            is_final=True,
        ),
    ),
    Signature(
        ["need at least one array to concatenate"],
        replace(_CLASS_NAMES, in_traceback=_IN_DATASET_CODE),
        replace(_NO_OBJECTS, in_traceback=_IN_DATASET_CODE),
    ),
    Signature(
        ["SizeMismatchError: ...got ({a}, {b}), expect ({c}, {d})"],
        Cause(
            "image-orientation",
            "width and height are swapped, as happens with an EXIF rotation",
            when=lambda a, b, c, d: (a, b) == (d, c),
            in_dataset=True,
        ),
        Cause("image-size-mismatch", "an image is not of the declared size", in_dataset=True),
    ),
    Signature(
        [
            "image file is truncated",
            "cannot identify image file",
            "UnidentifiedImageError: ",
            "Error: broken data stream",
            "OSError: Truncated File Read",
            "Unsupported image file. Only jpeg",
            "Image is incomplete or truncated",
            "Error: broken PNG file",
            "Error: unrecognized data stream",
            "Error: decoder error",
            "Error: ...Unsupported image file",
            "Error: ...Not a JPEG file",
            "Error: ...Expected a non empty file",
            "Error: ...Expected a non empty 1-dimensional",
            "Error: ...Out of bound read in decode",
        ],
        *proven_while_loading(_UNREADABLE),
    ),
    Signature(
        ["DecompressionBombError: "],
        *proven_while_loading(
            replace(_UNREADABLE, message="an image has more pixels than Pillow allows")
        ),
    ),
    # OpenCV returns None for a missing file and for a corrupt one, and the next call fails.
    Signature(
        [f"(-215:Assertion failed) !{name}.empty()" for name in ("_src", "src", "ssize")],
        _MISSING,
        *proven_while_loading(_UNREADABLE),
    ),
    Signature(
        ["FileNotFoundError: ", "Error: ...[Errno 2] No such file", "Error: Image Not Found"],
        replace(_MISSING, in_message=f"{_IMAGE}|.npy", proves=True, while_loading=True),
        replace(_MISSING, in_message=_IMAGE),
    ),
    _dataset_defect(
        "id-dangling",
        "the detections have image ids that are not in the annotations, or that are tensors",
        "Results do not correspond to current coco set",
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
    _dataset_defect(
        "annotation-missing",
        "an annotation is missing a field that evaluation needs",
        "KeyError: 'area'",
        "KeyError: 'iscrowd'",
    ),
    Signature(
        ["IndexError: list index out of range"],
        Cause(
            "polygon-degenerate",
            "an object's segmentation is empty",
            in_traceback=("frPyObjects",),
            is_final=True,
            in_dataset=True,
        ),
        Cause(
            "non-finite-value",
            "the loss was NaN, so the model detected nothing",
            in_traceback=("loadRes",),
            loss="non-finite",
        ),
        Cause("box-unmatched", "the model detected nothing", in_traceback=("loadRes",)),
    ),
    Signature(
        ["(AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = -1.000"],
        Cause(
            "annotation-missing",
            "evaluation found no usable ground truth",
            # pycocotools also prints this line when the limit on detections is not 100.
            not_in_log="area=   all | maxDets={} ] = 0.",
            in_dataset=True,
        ),
        role=Role.WARNING,
    ),
]
