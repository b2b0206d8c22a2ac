import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

import detsan
from detsan.training.data.samples import Samples
from detsan.training.data.transforms import resize_mask


@pytest.mark.parametrize("epoch", [None, 0, 1])
def test_boxes_masks_and_labels_follow_the_image(selection, settings, epoch):
    samples = Samples(selection, settings)
    for row in selection.split.train:
        image, target = samples.load(row, epoch)
        assert max(image.shape[1:]) == settings.image_size.longer
        extents = masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1])
        assert torch.allclose(extents, target["boxes"], atol=0.6)
        for mask, label in zip(target["masks"].bool(), target["labels"], strict=True):
            channel = {"red": 0, "blue": 2}[settings.categories[label].name]
            assert image[channel][mask].mean() > 0.7


def test_invalid_boxes_and_crowds_are_not_targets_and_targets_may_be_empty(selection, settings):
    samples = Samples(selection, settings)
    targets = [samples.load(row, 0)[1] for row in selection.split.train]
    assert sorted(len(target["boxes"]) for target in targets) == [0] + [2] * 9
    for row in selection.split.train:
        image, target = samples.load(row, 0)
        assert not detsan.check_targets([image], [target], num_classes=2)


def test_augmentation_depends_on_the_epoch_and_not_on_the_order_of_reading(selection, settings):
    def images(epoch, rows):
        samples = Samples(selection, settings)
        return {row: samples.load(row, epoch)[0] for row in rows}

    forwards, backwards, later = images(0, range(6)), images(0, range(5, -1, -1)), images(1, [0])
    assert all(torch.equal(forwards[row], backwards[row]) for row in forwards)
    assert not torch.equal(forwards[0], later[0])


def test_a_thin_mask_survives_shrinking():
    mask = np.zeros((400, 400), bool)
    mask[200, 100:300] = True
    rows, columns = resize_mask(mask, (20, 20)).nonzero()
    assert set(rows) <= {9, 10}
    assert set(columns) == set(range(5, 15))


def test_an_empty_mask_stays_empty():
    assert not resize_mask(np.zeros((40, 40), bool), (20, 20)).any()
