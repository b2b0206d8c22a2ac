"""Rules about the arguments of tensor operators."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "index-out-of-bounds",
        "error",
        summary="An index lies past the end of its axis.",
        why=(
            'On a GPU this is a "device-side assert", reported at a later line, after which no '
            "tensor can be printed."
        ),
        help="Find where the index is computed, and compare its range with the axis.",
        example="grid[image, (cy * 13).long(), (cx * 13).long()] = 1  # cx is 1.0",
    ),
    Rule(
        "index-negative",
        "warning",
        summary="A write has both negative and other indices in one tensor.",
        why=(
            "Negative indices count from the far end, so those values land on the opposite "
            "side, and nothing is raised."
        ),
        help="Drop the entries that fall outside, or clamp the indices at 0.",
        example="grid[image, row, (cx * 13).floor().long()] = 1  # cx is -0.03",
    ),
    Rule(
        "roi-batch-index",
        "error",
        summary="A region names an image or a mask plane that is not there.",
        why=(
            'The RoI kernels do not check it, and read foreign memory. On a GPU that is "an '
            'illegal memory access" at a later line, or silently wrong numbers.'
        ),
        help="The first column of each region is its image's position in the batch, from 0.",
        example="roi_align(features[:2], torch.tensor([[2.0, 0, 0, 8, 8]]), 7)",
    ),
    Rule(
        "roi-too-large",
        "error",
        summary="A RoI operator's work passes the kernel's 32-bit indexing.",
        why="The index wraps round, so the kernel crashes or leaves its output unwritten.",
        help="Pool the regions in several calls, or use fewer or smaller ones.",
        example="roi_align(features, regions, 14)  # 50,000 regions x 256 channels x 14 x 14",
    ),
    Rule(
        "probability-out-of-range",
        "error",
        summary="Binary cross-entropy or a sampler gets values outside its domain.",
        why='On a GPU this is a "device-side assert", reported at a later line.',
        help=(
            "Give binary_cross_entropy values from 0 to 1, or use binary_cross_entropy_with_logits."
        ),
        example="F.binary_cross_entropy(logits, target)  # no sigmoid",
    ),
)
