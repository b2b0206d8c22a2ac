"""NaN, infinity, and the errors that they turn into."""

from detsan.logs.signatures.signature import Cause, Role, Signature

_RISING = Cause("loss-diverged", "the loss climbed until it overflowed", loss="rising")
_DIVERGED = Cause("loss-diverged", "the learning rate is too high for these weights")
_NAN = Cause("non-finite-value", "an operator made a NaN, which spread")
_HALF = Cause("half-overflow", "a value overflowed in half precision, if the run used it")
_UNTRAINED = Cause(
    "frozen-norm-untrained",
    "a frozen normalisation has no trained statistics, so the first loss was already huge",
    loss="huge from the start",
)
_FLAT_BOX = Cause("box-degenerate", "a box of no width gave an infinite target", in_files=True)

LOST_LOSS = Signature(
    [
        "Loss is nan, stopping training",
        "Loss is inf, stopping training",
        "Loss became infinite or NaN",
        "loss become infinite or NaN",
    ],
    _RISING,
    _UNTRAINED,
    _NAN,
    _FLAT_BOX,
    _DIVERGED,
)

SIGNATURES = [
    LOST_LOSS,
    Signature(["contain Inf/NaN. Training has diverged"], _RISING, _UNTRAINED, _DIVERGED, _HALF),
    Signature(
        [
            "all elements of input should be between 0 and 1",
            "`input >= 0. && input <= 1.`",
            "input_val >= zero && input_val <= one",
        ],
        _RISING,
        Cause("non-finite-value", "a NaN from upstream reached a binary cross-entropy"),
        Cause("probability-out-of-range", "a binary cross-entropy got logits, not probabilities"),
        is_native=True,
    ),
    Signature(
        ["all elements of target should be between 0 and 1", "target_val >= zero"],
        Cause("probability-out-of-range", "a binary cross-entropy got targets outside 0 to 1"),
        is_native=True,
    ),
    Signature(
        [
            "assert (boxes1[:, 2:] >= boxes1[:, :2]).all()",
            "boxes1 must be in [x0, y0, x1, y1]",
            "matrix contains invalid numeric entries",
            "cost matrix is infeasible",
        ],
        _RISING,
        Cause("non-finite-value", "the model predicted NaN, which its matcher refused"),
        _HALF,
        _DIVERGED,
    ),
    Signature(
        ["assert (boxes2[:, 2:] >= boxes2[:, :2]).all()", "boxes2 must be in [x0, y0, x1, y1]"],
        Cause("box-format", "target boxes are not in the format that the loss expects"),
        Cause("box-degenerate", "a target box has a negative size", in_files=True),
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
