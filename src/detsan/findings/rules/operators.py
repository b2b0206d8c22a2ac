"""Rules about the arguments of tensor operators."""

from detsan.findings.rules.rule import Rule

RULES = (
    Rule(
        "index-out-of-bounds",
        "error",
        summary="An index is out of bounds for its axis.",
        why=(
            'On a GPU this is a "device-side assert", reported at a later line. After it, no '
            "tensor can be printed."
        ),
        help="Find where the index is computed, and compare its range with the size of the axis.",
        example="grid[image, (cy * 13).long(), (cx * 13).long()] = 1  # cx is 1.0",
    ),
    Rule(
        "index-negative",
        "warning",
        summary="An indexed write mixes negative and non-negative indices in one tensor.",
        why=(
            "Negative indices count from the end, so those values are written to the opposite "
            "side, and no error is raised."
        ),
        help="Drop the entries that fall outside, or clamp the indices at 0.",
        example="grid[image, row, (cx * 13).floor().long()] = 1  # cx is -0.03",
    ),
    Rule(
        "roi-batch-index",
        "error",
        summary="A RoI refers to an image or a mask that does not exist.",
        why=(
            "The RoI kernels do not check the index, and read outside the tensor. On a GPU that "
            "gives an illegal-access CUDA error at a later line, or silently wrong numbers."
        ),
        help="Set the first column of each RoI to its image's index in the batch, starting at 0.",
        example="roi_align(features[:2], torch.tensor([[2.0, 0, 0, 8, 8]]), 7)",
    ),
    Rule(
        "roi-too-large",
        "error",
        summary="A RoI operator has more elements than its kernel's 32-bit index can count.",
        why="The index overflows, so the kernel crashes or leaves its output unwritten.",
        help="Pool the RoIs in several calls, or use fewer or smaller ones.",
        example="roi_align(features, rois, 14)  # 50,000 RoIs x 256 channels x 14 x 14",
    ),
    Rule(
        "probability-out-of-range",
        "error",
        summary="Binary cross-entropy or a sampler gets values that are not valid probabilities.",
        why='On a GPU this is a "device-side assert", reported at a later line.',
        help=(
            "Pass values from 0 to 1 to binary_cross_entropy, or use "
            "binary_cross_entropy_with_logits."
        ),
        example="F.binary_cross_entropy(logits, target)  # no sigmoid",
    ),
    Rule(
        "device-error",
        "error",
        summary="A GPU kernel that detsan does not guard has failed.",
        why=(
            "Kernels run asynchronously, so the error shows at a later line. The kernel ran in "
            "this step, or at the end of the one before."
        ),
        help=(
            "Look at compiled extensions, Triton kernels and torch.compile. To get the kernel's "
            "own line, run this batch again with CUDA_LAUNCH_BLOCKING=1."
        ),
        example="mmcv.ops.roi_align(features, rois, 7)  # a region names a missing image",
    ),
)
