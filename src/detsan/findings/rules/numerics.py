"""Rules about losses and gradients."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "non-finite-value",
        "error",
        summary="An operator makes NaN or infinity from finite input, and it reaches the loss.",
        why="One optimizer step on this loss makes every weight NaN.",
        help="Keep the operator's input inside its domain, or drop the data that leaves it.",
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
            "Move the input away from the point where the slope is infinite, as in (x + "
            "eps).sqrt(), or select the wanted entries before the operator rather than after "
            "it."
        ),
        example="((a - b) * present).square().sum(-1).sqrt()  # 0 wherever nothing is present",
    ),
    Rule(
        "half-overflow",
        "error",
        summary="A value overflows in half precision, where float32 would have been finite.",
        why=(
            "float16 ends at 65,504, which is the area of a box 256 pixels wide. GradScaler "
            "does not help with an overflow in the forward pass."
        ),
        help="Do this arithmetic in float32, with .float() outside autocast, or train in bfloat16.",
        example="area = width.half() * height.half()  # 448 * 384",
    ),
    Rule(
        "loss-diverged",
        "error",
        summary="The input is sound, and the loss grows without bound.",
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
        summary="A loss term is capped, overwritten or detached, so it gives no gradient.",
        why=(
            "What that term should train learns nothing, while the total looks healthy. A cap "
            "also hides the fault that made the term large."
        ),
        help=(
            "Remove the cap and find why the term is large. To bound the step, clip gradients "
            "instead."
        ),
        example="loss = torch.stack(terms).clamp(max=10).sum()",
    ),
    Rule(
        "loss-broadcast",
        "warning",
        summary="A loss compares tensors of different shapes.",
        why="They are broadcast, so each prediction is compared with targets that are not its own.",
        help="Give both the same shape. If broadcasting is meant, say so with expand_as.",
        example="F.mse_loss(predicted, target)  # (N, 1) against (N,)",
    ),
    Rule(
        "empty-reduction",
        "warning",
        summary="A mean is taken over nothing.",
        why="The mean of no values is NaN, and so is every sum or score that it joins.",
        help="Handle the empty case, or divide a sum by max(count, 1).",
        example="F.mse_loss(masks[scores > 0.9], truth)  # no detection passes",
    ),
)
