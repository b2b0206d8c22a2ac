"""Rules about losses and gradients."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "non-finite-value",
        "error",
        summary="An operator produces NaN or infinity from finite input, and it reaches the loss.",
        why="One optimizer step on this loss makes every weight NaN.",
        help="Keep the operator's input in its valid range, or drop the data that is outside it.",
        example="torch.log(width / anchor)  # one width is 0",
    ),
    Rule(
        "non-finite-gradient",
        "error",
        summary="The loss is finite, but an operator's gradient is NaN or infinite.",
        why=(
            "One optimizer step on these gradients makes the weights NaN. Masking the result "
            "does not help, since zero times infinity is NaN."
        ),
        help=(
            "Move the input away from the point where the gradient is infinite, as in "
            "(x + eps).sqrt(), or select the entries you need before the operator, not after it."
        ),
        example="((a - b) * present).square().sum(-1).sqrt()  # 0 wherever nothing is present",
    ),
    Rule(
        "half-overflow",
        "error",
        summary="A value overflows in half precision, where float32 would have been finite.",
        why=(
            "The largest float16 is 65,504, about the area of a 256 x 256 box. GradScaler "
            "does not help with an overflow in the forward pass."
        ),
        help="Do this arithmetic in float32, with .float() outside autocast, or train in bfloat16.",
        example="area = width.half() * height.half()  # 448 * 384",
    ),
    Rule(
        "loss-diverged",
        "error",
        summary="The input is valid, but the loss grows without limit.",
        why="Each step overshoots further than the last, until the numbers overflow.",
        help=(
            "Lower the learning rate, warm it up over the first few hundred steps, and clip "
            "gradients."
        ),
        example="SGD(model.parameters(), lr=8.0)",
    ),
    Rule(
        "loss-clamped",
        "warning",
        summary="A loss term is clamped, overwritten or detached, so it gives no gradient.",
        why=(
            "The model learns nothing from that term, while the total loss looks normal. A clamp "
            "also hides the problem that made the term large."
        ),
        help=(
            "Remove the clamp and find out why the term is large. To limit the size of a step, "
            "clip gradients instead."
        ),
        example="loss = torch.stack(terms).clamp(max=10).sum()",
    ),
    Rule(
        "loss-broadcast",
        "warning",
        summary="A loss compares tensors of different shapes.",
        why="They are broadcast, so each prediction is compared with the wrong targets.",
        help="Give both the same shape. If you want broadcasting, call expand_as explicitly.",
        example="F.mse_loss(predicted, target)  # (N, 1) against (N,)",
    ),
    Rule(
        "empty-reduction",
        "warning",
        summary="A mean is taken over an empty tensor.",
        why="The mean of no values is NaN, and so is every sum or score that includes it.",
        help="Handle the empty case, or divide a sum by max(count, 1).",
        example="F.mse_loss(masks[scores > 0.9], target)  # no detection passes",
    ),
)
