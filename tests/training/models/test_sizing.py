import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detsan.training.models import ObjectSizes


def objects(heights, widths, image_side, labels=None):
    sizes_hw = np.column_stack([heights, widths]).astype(float)
    labels = np.zeros(len(sizes_hw), int) if labels is None else np.array(labels)
    return ObjectSizes(sizes_hw, np.full(len(sizes_hw), float(image_side)), labels, 10)


def fitted(sizes):
    return sizes.at(sizes.image_side())


def test_small_objects_keep_their_pixels_and_get_fine_strides():
    sizes = objects(np.linspace(6, 25), np.linspace(6, 25), image_side=512)
    assert sizes.image_side() == 512
    assert fitted(sizes).strides() == (4, 8)
    assert not fitted(sizes).are_large()


def test_a_few_tall_objects_get_small_images_deep_features_and_tall_anchors():
    sizes = objects(np.linspace(200, 350), np.linspace(70, 140), image_side=520)
    assert sizes.image_side() == 256
    assert fitted(sizes).strides() == (8, 16)
    assert fitted(sizes).are_large()
    assert fitted(sizes).anchor_ratios() == pytest.approx((2.6,), abs=0.1)


def test_objects_that_fill_the_image_get_the_deepest_stage():
    assert fitted(objects([480, 500], [400, 450], image_side=520)).strides() == (8, 16, 32)


def test_a_rare_small_class_decides_the_image_size():
    sides = [20] * 2 + [200] * 98
    assert objects(sides, sides, 640, labels=[0] * 2 + [1] * 98).image_side() == 448
    assert objects(sides, sides, 640).image_side() == 256


@given(
    st.lists(st.tuples(st.floats(0.01, 1), st.floats(0.01, 1)), min_size=1, max_size=20),
    st.integers(8, 20_000),
)
def test_any_objects_give_anchors_that_a_network_can_use(shares, image_side):
    sizes = fitted(objects(*(np.array(shares) * image_side).T, image_side))
    levels = sizes.anchor_sizes(len(sizes.strides()))
    assert len(levels) == len(sizes.strides()) >= 2
    assert len({len(level) for level in levels}) == 1
    for ratio in sizes.anchor_ratios():
        assert round(levels[0][0] * min(ratio, 1 / ratio) ** 0.5 / 2) >= 1


def test_objects_are_isotropic_only_if_every_class_is():
    heights, widths = [10, 20, 15, 60], [20, 10, 15, 20]
    assert objects(heights[:3], widths[:3], 256).are_isotropic()
    assert not objects(heights, widths, 256, labels=[0, 0, 0, 1]).are_isotropic()
