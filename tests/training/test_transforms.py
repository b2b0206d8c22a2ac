import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from detsan.training.data.transforms import augment
from detsan.training.settings import Augmentation


@pytest.mark.parametrize(("size_hw", "poses"), [((12, 12), 8), ((12, 16), 4)])
def test_boxes_masks_and_regions_turn_with_their_image(size_hw, poses):
    image = torch.zeros(3, *size_hw)
    image[0, 1:3, 2:7] = image[1, 8:, :3] = 1
    target = {
        "boxes": torch.tensor([[2.0, 1, 7, 3]]),
        "masks": image[:1].byte(),
        "ignore": image[1].bool(),
    }
    seen = set()
    for seed in range(64):
        turned, moved = augment(image, target, Augmentation(turn=True), np.random.default_rng(seed))
        assert turned.shape == image.shape
        assert torch.equal(moved["masks"], turned[:1].byte())
        assert torch.equal(moved["ignore"], turned[1].bool())
        assert torch.equal(moved["boxes"], masks_to_boxes(moved["masks"]) + torch.eye(4)[2:].sum(0))
        seen.add(tuple(moved["boxes"][0].tolist()))
    assert len(seen) == poses
