"""Error messages about bad indices, and the GPU errors that they turn into."""

import re
from dataclasses import replace

from detsan.crashlogs.signatures.frameworks import OTHER_CATEGORIES
from detsan.crashlogs.signatures.numerics import NAN
from detsan.crashlogs.signatures.signature import Cause, Role, Signature

_YOLO = "build_targets|yolo"
_SAMPLER = "fg_bg_sampler|randperm|label_and_sample_anchors|subsample_labels"
_CLASS_LOOKUP = (
    "matcher.py|cost_class|retinanet.py|fcos.py|fastrcnn_loss|loss_labels|mask_logits[|tcls["
    "|pd_scores["
)
_MASK_HEAD = "project_masks_on_boxes|maskrcnn_loss"
_INDEX_NUMBERS = ("index", "axis", "size")
_SHAPE = re.compile(r"tensor of size \[(\d{1,20}(?:, \d{1,20}){0,63})\]")

_LABEL = Cause(
    "label-out-of-range", "a label is too large for the model's number of classes", in_dataset=True
)
_CLASS_LOSS = replace(
    _LABEL, in_traceback=("fastrcnn_loss|cross_entropy|matcher.py|box_ops.py|cls_loss",)
)
_EDGE = Cause(
    "box-center-on-edge",
    "a box's center is on the image's edge, one past the last grid cell",
    in_traceback=(_YOLO,),
    in_dataset=True,
)
_PIXELS = Cause(
    "box-units",
    "boxes are in pixels where 0 to 1 is expected",
    in_traceback=(_YOLO,),
    in_dataset=True,
)
_FEW_MASKS = Cause("target-count-mismatch", "an image has fewer masks than boxes")
_FEW_LABELS = replace(
    _FEW_MASKS,
    message="an image has fewer labels than boxes",
    in_traceback=("assign_targets_to_proposals|select_training_samples",),
)
_ROI = Cause(
    "roi-batch-index",
    "a RoI's batch index is outside the batch",
    help="If your code builds RoIs, check that their first column is an index into the batch. "
    "Any other kernel can cause this error too.",
)
_NAN_BOX = Cause("box-not-finite", "a NaN or infinite box reached a RoI operator")
_INDEX = Cause("index-out-of-bounds", "an index is out of bounds")
# The rules' own texts are about a GPU's assertion, and these errors come from NumPy or the CPU.
_HOST_INDEX = replace(_INDEX, why="An axis of size N takes the indices from -N to N - 1.")
_HOST_LABEL = replace(_LABEL, why="The code uses each label as an index into the class scores.")
_SCATTERED = Cause(
    "data-parallel-scatter",
    "DataParallel sent targets and their images to different GPUs",
    in_traceback=("parallel_apply",),
)
_AFTER_NAN = Cause(
    "non-finite-value",
    "the loss was already NaN, and a kernel's assertion failed on it",
    loss="non-finite",
    help=NAN.help,
)
_RANDPERM = Cause(
    "library-bug",
    "randperm in torch 1.8.1 with CUDA 11.1 gives invalid indices to the anchor sampler",
    in_traceback=("IndexKernel.cu:142", _SAMPLER),
    help="Check torch.__version__. torch 1.8.2 and 1.9.0 have the fix.",
)
_GLUON_BATCH = Cause(
    "model-config",
    "gluon-cv's mask head assumes the training batch size, but validation uses a different one",
    is_final=True,
    why="The head splits its detections evenly among that many images.",
    help="Upgrade gluon-cv to 0.9.2 or later, or train with one image per device.",
)

SIGNATURES = [
    Signature(
        [
            "_target < n_classes failed",
            " t < n_classes failed",
            "indexAtDim < data.baseSizes[dim]",
        ],
        _LABEL,
        is_printed=True,
    ),
    Signature(
        ["Target {index} is out of bounds"],
        replace(
            _HOST_LABEL,
            message="a label is $index, and labels cannot be negative",
            when=lambda index: index < 0,
            help="Look for a 1 that is subtracted from labels that start at 0. If $index marks "
            "padding, pass it as the loss's ignore_index.",
        ),
        replace(_HOST_LABEL, message="the label $index is too large for the model's classes"),
    ),
    Signature(["Class values must be smaller than num_classes"], _HOST_LABEL),
    Signature(
        [
            "IndexKernel.cu:...Assertion ",
            '&& "index out of bounds"',
            "ScatterGatherKernel.cu:...Assertion ",
            "srcIndex < srcSelectDimSize",
        ],
        _RANDPERM,
        _CLASS_LOSS,
        replace(_LABEL, in_traceback=("ScatterGatherKernel.cu", "tal.py|one_hot|assigner")),
        # With no index to go by, it takes the code that looks up grid cells. Newer YOLOs have none.
        replace(_EDGE, in_traceback=("build_targets|yolo_layer|yololayer|region_loss",)),
        _SCATTERED,
        _FEW_LABELS,
        replace(_LABEL, in_traceback=("roi_heads.py|retinanet.py|fcos.py",)),
        _INDEX,
        _LABEL,
        is_printed=True,
    ),
    Signature(
        [
            "index {index} is out of bounds for dimension {axis} with size {size}",
            "index {index} is out of bounds for axis {axis} with size {size}",
        ],
        replace(OTHER_CATEGORIES, in_traceback=("precisions[",), is_final=True),
        replace(_GLUON_BATCH, in_traceback=("mxnet|gluon", "mask_rcnn")),
        # The head has split its detections evenly among more images than the batch has.
        replace(
            _GLUON_BATCH,
            in_traceback=("asnumpy", "indexing_op"),
            when=lambda index, axis, size: (
                axis == 1 and index > size > 1 and not (index + 1) % size
            ),
        ),
        replace(_HOST_LABEL, in_traceback=(_CLASS_LOOKUP,), is_final=True),
        replace(
            _HOST_LABEL,
            in_traceback=(_YOLO,),
            when=lambda index, axis, size: axis == 4,
            is_final=True,
        ),
        replace(_EDGE, when=lambda index, axis, size: index == size > 4),
        replace(_PIXELS, when=lambda index, axis, size: index > 4 * size and size > 4),
        replace(
            _EDGE,
            message="a box's center is outside the image, past the last grid cell",
            in_traceback=(_YOLO, "gj, gi|gj[|, j, i]|grid_y|grid_x"),
            when=lambda index, axis, size: size > 4 and index <= 4 * size,
            help="Check that the labels are center x, center y, width and height, divided by the "
            "size of their own image. Clamping the cell would only hide this.",
        ),
        _SCATTERED,
        replace(_HOST_LABEL, in_traceback=(_YOLO,)),
        replace(_FEW_LABELS, in_traceback=("roi_heads",)),
        replace(_HOST_INDEX, proves=True),
    ),
    Signature(
        [
            "index {index} out of range for tensor of size [...] at dimension {axis}",
            "index {index} is out of bounds for dimension with size {size}",
            "index {index} is out of bounds for size {size}",
            "tried to access index {index} on a tensor of {size} elements",
            "INDICES element is out of DATA bounds, id={index} axis_dim={size}",
            "IndexError: index is out of bounds for dimension with size {size}",
        ],
        replace(_HOST_INDEX, proves=True),
    ),
    Signature(
        ["IndexError: index out of range in self", "operator contains indices out of bound"],
        _HOST_INDEX,
    ),
    Signature(
        [
            "illegal memory access",
            "THCudaCheck FAIL...error=77 ",
            "THCudaCheck FAIL...error=700 ",
            "CUDA error: misaligned address",
        ],
        replace(_FEW_MASKS, in_traceback=(_MASK_HEAD,)),
        replace(_FEW_MASKS, in_traceback=("maskrcnn|mask_rcnn|mrcnn",)),
        _ROI,
        _NAN_BOX,
        Cause(
            "uncaught-exception",
            "a compiled extension ran on the wrong device",
            why="Many extensions launch on the current device, and not on that of their input.",
            help="If it fails only on a GPU other than 0, call torch.cuda.set_device first.",
        ),
        role=Role.ASYNC,
        ends_context=True,
    ),
    Signature(
        ["device-side assert triggered", "failed to synchronize", "cudaErrorAssert"],
        _AFTER_NAN,
        replace(_RANDPERM, in_traceback=("line 889, in _call_impl", _SAMPLER)),
        replace(
            _AFTER_NAN,
            message="a NaN from an earlier operator reached a binary cross-entropy",
            in_traceback=("in binary_cross_entropy",),
            loss=None,
        ),
        _CLASS_LOSS,
        _EDGE,
        _LABEL,
        _INDEX,
        Cause("probability-out-of-range", "a NaN reached a binary cross-entropy", help=NAN.help),
        role=Role.ASYNC,
        ends_context=True,
    ),
    # These have no known cause. They are listed so that they are reported as asynchronous.
    Signature(["block: [...] Assertion "], is_printed=True),
    Signature(
        [
            "_STATUS_EXECUTION_FAILED",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_MAPPING_ERROR",
            "unspecified launch failure",
        ],
        role=Role.ASYNC,
    ),
    Signature(
        [
            "Segmentation fault$",
            "Segmentation fault (core",
            "Segmentation fault: {}",
            ": line {}: ... Segmentation fault",
            "signal 11 (Segmentation fault",
            "terminated with signal SIGSEGV",
            "Signal 11 (SIGSEGV)",
            "died with <Signals.SIGSEGV",
            "exit code -1073741819 (0xC0000005)",
            "Windows fatal exception: access violation",
            "killed by signal: Segmentation",
        ],
        replace(_FEW_MASKS, in_traceback=(_MASK_HEAD,)),
        replace(_NAN_BOX, in_traceback=("roi_align",)),
        is_printed=True,
    ),
]


def index_evidence(message: str, numbers: dict[str, float]) -> dict[str, int]:
    """Return the `index`, `axis` and `size` that an index error gives. Empty for other errors."""
    evidence = {n: v for n, v in numbers.items() if n in _INDEX_NUMBERS and isinstance(v, int)}
    if "axis" in evidence and "size" not in evidence and (shape := _SHAPE.search(message)):
        sizes = shape[1].split(", ")
        if -len(sizes) <= evidence["axis"] < len(sizes):
            evidence["size"] = int(sizes[evidence["axis"]])
    return evidence
