"""Making a trained detector faster at inference. Its outputs change only by float rounding."""

import torch

from detsan.training.models.backbone import FoldedConv, fold_frozen_norms
from detsan.training.models.detector import Detector

_LARGE_BLOCK_BYTES = 31 << 20  # glibc adapts to blocks of up to 32 MiB


def optimize_for_inference(detector: Detector) -> Detector:
    """Change `detector` in place. It can then not be trained or saved."""
    fold_frozen_norms(detector.eval(), freeze=True)
    # glibc returns freed memory to the system, and each layer then waits for new pages, until it
    # has seen a larger block freed.
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8)
    for parent in list(detector.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, FoldedConv):
                parent.add_module(name, child.fused())
    return detector.eval().requires_grad_(False)
