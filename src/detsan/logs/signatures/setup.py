"""Models that are put together wrongly, and libraries that are at fault."""

from dataclasses import replace

from detsan.logs.signatures.signature import Cause, Signature

_ANCHORS = Cause("model-config", "the anchor sizes do not match the feature levels")


def _library(message: str, remedy: str, *wordings: str) -> Signature:
    return Signature(list(wordings), Cause("library-bug", message, help=remedy))


SIGNATURES = [
    _library(
        "torch 1.8.0 with CUDA 11.1 has a broken randperm",
        "Upgrade to torch 1.8.2 or later.",
        "radix_sort: failed on 1st step: cudaErrorInvalidDevice",
    ),
    _library(
        "torchvision was built for another torch, or without CUDA",
        "Reinstall torch and torchvision with one command, so that they match.",
        "Could not run 'torchvision::",
        "operator torchvision::... does not exist",
        "No such operator torchvision::",
        "Couldn't load custom C++ ops",
    ),
    _library(
        "old YOLO loss code clamps an index by a float, which torch refuses from 1.12 on",
        "Update the YOLO code, or call .long() on the bounds that it gives to clamp_.",
        "result type Float can't be cast to the desired output type long int",
    ),
    _library(
        "pycocotools 2.0.9 and 2.0.10 need an 'info' field",
        "Upgrade to pycocotools 2.0.11.",
        "KeyError: 'info'",
    ),
    Signature(["Anchors should be Tuple[Tuple[int]]"], _ANCHORS),
    Signature(
        ["shape '[{}, 3, {}, {}, {}]' is invalid for input of size"],
        Cause("model-config", "the filters before a YOLO layer are not 3 * (classes + 5)"),
    ),
    Signature(
        ["shape '[{}, -1]' is invalid for input of size"],
        replace(_ANCHORS, given=("rpn.py",), settles=True),
        Cause("uncaught-exception", "unknown failure: a tensor cannot take a shape"),
    ),
    Signature(
        ["size of tensor a ({a}) must match the size of tensor b (3) at non-singleton dimension 0"],
        Cause(
            "data-parallel-scatter",
            "DataParallel split each image by its channels",
            given=("parallel_apply|data_parallel",),
            settles=True,
        ),
        Cause(
            "image-range",
            "an image does not have three channels",
            given=("normalize",),
            settles=True,
        ),
        Cause("uncaught-exception", "unknown failure: two tensors differ in size"),
    ),
    Signature(
        ["Expected more than 1 value per channel when training"],
        Cause(
            "model-config",
            "BatchNorm got a batch of one, with a 1x1 feature map",
            help="Give the training loader drop_last=True.",
        ),
    ),
    Signature(
        ["could not be broadcast together with shapes ({},) (17,)"],
        Cause(
            "model-config",
            "evaluation has COCO's 17 keypoints, and the data has another number",
            help="Give params.kpt_oks_sigmas one value for each of your keypoints.",
        ),
    ),
]
