"""Error messages about NaN, infinity, and other values that a loss cannot take."""

from dataclasses import replace

from detsan.crashlogs.signatures.signature import Cause, Role, Signature

_RISING = Cause("loss-diverged", "the loss grew until it overflowed", loss="rising")
_DIVERGED = Cause("loss-diverged", "the learning rate is too high for these weights")
NAN = Cause(
    "non-finite-value",
    "an operator produced a NaN, which spread",
    help="Find the first operator that gives a NaN, which a log does not show.",
)
_HALF = Cause(
    "half-overflow",
    "a value overflowed in half precision, if the run used it",
    help="Run once in float32. If that passes, train in bfloat16, or compute the loss in float32.",
)
_USES_HALF = (
    "Using 16bit",
    " amp=True",
    "use_amp=True",
    "'use_amp': True",
    "fp16=True",
    "AmpOptimWrapper",
)
_IN_HALF = [
    replace(_HALF, message="the run uses half precision, in which a value overflowed", in_log=words)
    for words in _USES_HALF
]
_UNTRAINED = Cause(
    "frozen-norm-untrained",
    "a frozen BatchNorm has no trained statistics, so the first loss was already huge",
    loss="huge from the start",
)
_DEGENERATE_BOX = Cause(
    "box-degenerate",
    "a box of zero width or height gave an infinite regression target",
    in_dataset=True,
    help="Look for such boxes, also after the last crop, and drop those that you find. A box of "
    "negative size is in another format, and must be converted instead.",
)
NO_PROPOSALS = replace(
    NAN,
    message="the RPN gave no proposals, as it does when its outputs are NaN",
    why="NaN boxes fail the filter on size, so none is left for the box head.",
    help="Look at the losses before this, and at the images' range. If both are fine, the RPN's "
    "score or size threshold removes every proposal.",
)

_GTX_16 = replace(
    _HALF,
    message="a GTX 16xx card gives NaN losses in mixed precision",
    in_log="GeForce GTX 16",
    help="Turn mixed precision off.",
)

NON_FINITE_LOSS = Signature(
    [
        "Loss is nan, stopping training",
        "Loss is inf, stopping training",
        "Loss is -inf, stopping training",
        "Loss became infinite or NaN",
        "loss become infinite or NaN",
        "non-finite loss, ending training",
        "The loss returned in training_step is ",
    ],
    _UNTRAINED,
    _RISING,
    replace(_DEGENERATE_BOX, loss="non-finite in box terms only"),
    _GTX_16,
    NAN,
    _DEGENERATE_BOX,
    _DIVERGED,
    is_printed=True,
)

SIGNATURES = [
    NON_FINITE_LOSS,
    Signature(
        [
            f"Error: ...{words}"
            for nan in ("nan", "NaN")
            for words in (f"oss is {nan}", f"{nan} loss", f"{nan} in loss", f"oss became {nan}")
        ],
        *NON_FINITE_LOSS.causes,
    ),
    Signature(
        [
            "No proposal boxes available for one of the images",
            "bg_num_rois = 0 and fg_num_rois = 0",
        ],
        _RISING,
        NO_PROPOSALS,
    ),
    Signature(["contain Inf/NaN. Training has diverged"], _UNTRAINED, _RISING, _DIVERGED, _HALF),
    Signature(
        [
            "all elements of input should be between 0 and 1",
            "input >= 0. && ",
            "input_val >= zero && input_val <= one",
        ],
        _RISING,
        replace(NAN, message="a NaN from an earlier operator reached a binary cross-entropy"),
        Cause("probability-out-of-range", "a binary cross-entropy got logits, not probabilities"),
        is_printed=True,
    ),
    Signature(
        ["all elements of target should be between 0 and 1", "target_val >= zero"],
        Cause(
            "probability-out-of-range",
            "a binary cross-entropy got targets outside 0 to 1",
            help="Look for masks of 0 and 255, class ids in place of one-hot rows, or an IoU "
            "target from a reversed box. The logits form of the loss would only hide this.",
        ),
        is_printed=True,
    ),
    Signature(
        ["probability tensor contains either", "invalid multinomial distribution"],
        Cause(
            "probability-out-of-range",
            "a sampler got NaN or negative probabilities",
            help="Look at the weights that it samples by: none may be negative, nor all zero.",
        ),
        NAN,
    ),
    Signature(
        [
            "assert (boxes1[:, 2:] >= boxes1[:, :2]).all()",
            "boxes1 must be in [x0, y0, x1, y1]",
            "matrix contains invalid numeric entries",
            "cost matrix is infeasible",
        ],
        _RISING,
        *_IN_HALF,
        replace(NAN, message="the model predicted NaN, which its matcher rejected"),
        _HALF,
        _DIVERGED,
    ),
    Signature(
        ["assert (boxes2[:, 2:] >= boxes2[:, :2]).all()", "boxes2 must be in [x0, y0, x1, y1]"],
        Cause(
            "box-format",
            "target boxes are not in the format that the loss expects",
            in_dataset=True,
            why="A target has a negative size, or is NaN.",
            help="DETR's losses take center x, center y, width and height, from 0 to 1.",
        ),
    ),
    Signature(
        ["cannot be converted to type ...Half without overflow"],
        Cause(
            "half-overflow",
            "a constant is too large for half precision",
            help="Use torch.finfo(x.dtype).min or .max in place of a constant such as -1e9.",
        ),
    ),
    Signature(
        ["returned nan values in its"],
        _RISING,
        Cause("non-finite-gradient", "an operator's gradient is NaN"),
    ),
    Signature(
        ["UserWarning: Using a target size"],
        Cause("loss-broadcast", "a loss compared tensors of different shapes"),
        role=Role.WARNING,
    ),
]
