"""What libraries say of images and annotations."""

from detsan.logs.signatures.signature import Cause, Role, Signature

_IMAGE = ".jpg|.jpeg|.png|.tif|.bmp|.webp"
_FORMAT = Cause("box-format", "boxes hold a size where corners are expected", in_files=True)
_NO_OBJECTS = Cause("annotation-missing", "the loader found no objects to use", in_files=True)
_CLASS_NAMES = Cause(
    "class-name-variant", "the config's class names are not those of the files", in_files=True
)


def _files(rule: str, message: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause(rule, message, in_files=True))


def _tensors(rule: str, message: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause(rule, message))


SIGNATURES = [
    Signature(
        [
            "boxes should have positive height and width",
            "is less than or equal to ..._min for bbox",
        ],
        Cause("box-degenerate", "a box has no width or no height", in_files=True),
        _FORMAT,
    ),
    Signature(
        ["for bbox ... to be in the range [0.0, 1.0], got {value}"],
        Cause(
            "box-outside-image",
            "a box reaches just past the image's edge",
            when=lambda value: -0.5 < value < 1.1,
            settles=True,
            in_files=True,
        ),
        Cause(
            "box-units",
            "boxes are in pixels where 0 to 1 is expected",
            when=lambda value: value > 3,
            in_files=True,
        ),
        Cause("box-format", "boxes are not in the format that was declared", in_files=True),
        Cause("box-outside-image", "a box reaches past the image's edge", in_files=True),
    ),
    _tensors(
        "target-malformed",
        "boxes have the wrong shape; with no objects it must be (0, 4)",
        "Expected target boxes to be",
        "No ground-truth boxes available for one of the images",
    ),
    _tensors("target-malformed", "labels are not int64", "target labels must of int64 type"),
    _tensors(
        "target-malformed",
        "regions lack their first column, which is the image's index",
        "boxes tensor shape is not correct as Tensor[K, 5]",
    ),
    _tensors(
        "target-malformed",
        "the default collate_fn cannot stack images or targets of different sizes",
        "stack expects each tensor to be equal size",
    ),
    _tensors(
        "image-range",
        "images are integers, not floats from 0 to 1",
        "Expected input images to be of floating type",
    ),
    _files(
        "label-out-of-range",
        "a label is past the declared classes, or the label cache is stale",
        "Label class {} exceeds",
    ),
    Signature(
        ["Box and segment counts should be equal"],
        Cause("annotation-mixed", "box rows and polygon rows are mixed", in_files=True),
        role=Role.WARNING,
    ),
    Signature(
        ["Sizes of tensors must match except in dimension {}. Expected size {a} but got size {b}"],
        Cause(
            "annotation-mixed",
            "a segmentation task was given boxes, not polygons",
            when=lambda a, b: 0 in (a, b),
            settles=True,
            in_files=True,
        ),
        Cause(
            "model-config",
            "the image size is not a multiple of the largest stride",
            when=lambda a, b: abs(a - b) == 1,
            settles=True,
        ),
        Cause("uncaught-exception", "unknown failure: tensors of different sizes were joined"),
    ),
    Signature(["need at least one array to concatenate"], _CLASS_NAMES, _NO_OBJECTS),
    Signature(
        ["SizeMismatchError: ...got ({a}, {b}), expect ({c}, {d})"],
        Cause(
            "image-orientation",
            "width and height are swapped, as an EXIF rotation does",
            when=lambda a, b, c, d: (a, b) == (d, c),
            in_files=True,
        ),
        Cause("image-size-mismatch", "an image's size is not the declared one", in_files=True),
    ),
    Signature(
        [
            "OSError: image file is truncated",
            "UnidentifiedImageError: cannot identify",
            "OSError: cannot identify image file",
            "OSError: broken data stream",
        ],
        Cause("image-unreadable", "an image file is cut short or spoilt", in_files=True),
    ),
    Signature(
        ["FileNotFoundError: ", "(-215:Assertion failed) !_src.empty()"],
        Cause(
            "image-missing",
            "an image that the annotations name is not there",
            given=(f"{_IMAGE}|_src.empty",),
            settles=True,
            in_files=True,
        ),
        Cause("uncaught-exception", "a file is not there"),
    ),
    _files(
        "id-dangling",
        "the results name image ids that the annotations lack, or hold them as tensors",
        "Results do not correspond to current coco set",
    ),
    _files(
        "polygon-degenerate",
        "a polygon has fewer than three points",
        "Argument 'bb' has incorrect type",
        "Exception: input type is not supported",
    ),
    _files(
        "annotation-missing",
        "an annotation lacks a field that evaluation needs",
        "KeyError: 'area'",
        "KeyError: 'iscrowd'",
    ),
    Signature(
        ["IndexError: list index out of range"],
        Cause(
            "polygon-degenerate",
            "an object's segmentation is empty",
            given=("frPyObjects",),
            settles=True,
            in_files=True,
        ),
        Cause("box-unmatched", "the model detected nothing", given=("loadRes",), settles=True),
        Cause("uncaught-exception", "unknown failure: a list index is out of range"),
    ),
    Signature(
        ["(AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = -1.000"],
        Cause("annotation-missing", "evaluation found no usable ground truth", in_files=True),
        role=Role.WARNING,
    ),
]
