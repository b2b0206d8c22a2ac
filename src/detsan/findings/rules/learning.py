"""Rules about training loops that run without an error, and learn badly."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "gradients-not-cleared",
        "warning",
        summary="Gradients survive the optimizer step, again and again.",
        why=(
            "backward() adds to .grad, so each step follows the sum of all earlier gradients. "
            "Accumulating gradients between two steps is no fault."
        ),
        help="Call optimizer.zero_grad() after each optimizer.step().",
        example="loss.backward()\noptimizer.step()  # and no zero_grad() in the loop",
    ),
)
