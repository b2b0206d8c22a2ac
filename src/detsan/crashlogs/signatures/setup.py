"""Error messages about misconfigured models, and about library bugs."""

from dataclasses import replace

from detsan.crashlogs.signatures.checkpoints import STALE_OPTIMIZER
from detsan.crashlogs.signatures.frameworks import EVALUATION_SIZE
from detsan.crashlogs.signatures.images import CHANNELS
from detsan.crashlogs.signatures.signature import Cause, Signature

_ANCHORS = Cause(
    "model-config",
    "the anchor sizes do not match the feature levels",
    help="Give AnchorGenerator one tuple of sizes and one of ratios for each feature level.",
)
_TORCHVISION_BUILD = Cause(
    "library-bug",
    "torchvision was built for a different torch version, or without CUDA",
    help="Reinstall torch and torchvision with one command, so that they match.",
)


def _library(message: str, fix: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause("library-bug", message, help=fix))


SIGNATURES = [
    _library(
        "torch 1.8.0 with CUDA 11.1 has a broken randperm",
        "Upgrade to torch 1.8.2 or later.",
        "radix_sort: failed on 1st step: cudaErrorInvalidDevice",
    ),
    Signature(
        [
            "operator torchvision::... does not exist",
            "No such operator torchvision::",
            "Couldn't load custom C++ ops",
        ],
        replace(_TORCHVISION_BUILD, proves=True),
    ),
    # A correct build says this too, on a device that the operator does not support.
    Signature(["Could not run 'torchvision::"], _TORCHVISION_BUILD),
    _library(
        "a compiled extension was built for a different torch version or GPU",
        "Install a build for your torch and CUDA versions, or compile it again.",
        "ImportError: ...undefined symbol: _ZN",
        "no kernel image is available for execution on the device",
        "RuntimeError: Not compiled with GPU support",
        "_impl: implementation for device cuda:{} not found",
        "PyTorch and torchvision were compiled with different CUDA",
    ),
    Signature(
        [
            "result type Float can't be cast to the desired output type long",
            "result type Float can't be cast to the desired output type __int64",
        ],
        Cause(
            "library-bug",
            "old YOLO loss code clamps an index by a float, which fails in torch 1.12 and later",
            in_traceback=("clamp_|build_targets|_positive|loss.py",),
            help="Update the YOLO code, or call .long() on the bounds that it passes to clamp_.",
        ),
    ),
    Signature(
        ["KeyError: 'info'"],
        Cause(
            "library-bug",
            "pycocotools 2.0.9 and 2.0.10 need an 'info' field",
            in_traceback=("pycocotools|loadRes",),
            help="Upgrade to pycocotools 2.0.11.",
        ),
    ),
    Signature(
        ["The num_classes ({}) in ... does not matches the length of"],
        Cause(
            "model-config",
            "a head's num_classes differs from the number of classes in the dataset",
            help="Set num_classes in every head, and the class names in every dataset.",
        ),
    ),
    Signature(
        ["Anchors should be Tuple[Tuple[int]]", "match between the number of feature maps"],
        replace(_ANCHORS, proves=True),
    ),
    Signature(
        ["shape '[{}, 3, {}, {}, {}]' is invalid for input of size"],
        Cause("model-config", "the number of filters before a YOLO layer is not 3 * (classes + 5)"),
    ),
    Signature(
        ["shape '[{}, -1]' is invalid for input of size"],
        replace(_ANCHORS, in_traceback=("rpn.py|in decode",)),
    ),
    Signature(
        ["size of tensor a ({a}) must match the size of tensor b (3) at non-singleton dimension 0"],
        Cause(
            "data-parallel-scatter",
            "DataParallel split each image by its channels",
            in_traceback=("parallel_apply|data_parallel",),
            is_final=True,
        ),
        STALE_OPTIMIZER,
        replace(CHANNELS, in_traceback=("normalize|mean",), if_pasted=True),
    ),
    Signature(
        ["size of tensor a ({a}) must match the size of tensor b ({b}) at non-singleton"],
        STALE_OPTIMIZER,
        EVALUATION_SIZE,
        replace(CHANNELS, in_traceback=("normalize|mean",), when=lambda a, b: {a, b} == {3, 4}),
    ),
    Signature(
        ["Expected more than 1 value per channel when training"],
        Cause(
            "model-config",
            "BatchNorm got a batch of one, with a 1x1 feature map",
            proves=True,
            why="BatchNorm cannot compute a variance from one value.",
            help="Pass drop_last=True to the training DataLoader.",
        ),
    ),
    Signature(
        ["could not be broadcast together with shapes ({},) (17,)"],
        Cause(
            "model-config",
            "evaluation expects COCO's 17 keypoints, but the data has a different number",
            why="Each keypoint is scored with its own tolerance.",
            help="Set params.kpt_oks_sigmas to one value per keypoint.",
        ),
    ),
]
