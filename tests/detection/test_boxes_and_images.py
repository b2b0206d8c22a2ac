"""Box conventions, and finding and decoding a batch's images."""

from typing import get_args

import numpy as np
import pytest

from detsan.detection import images
from detsan.detection.adapters import DetectionBatch
from detsan.detection.boxes import BOX_FORMATS, are_pixels, are_relative, from_xyxy, to_xyxy
from detsan.detection.targets.conventions import ConventionInference
from detsan.sanitizer.runtime import settings

STACK = np.zeros((2, 3, 32, 48))


@pytest.mark.parametrize(
    ("box_format", "box"),
    [("xyxy", [2, 4, 8, 14]), ("xywh", [2, 4, 6, 10]), ("cxcywh", [5, 9, 6, 10])],
)
def test_conversions(box_format, box):
    assert to_xyxy(np.array([box], float), box_format).tolist() == [[2, 4, 8, 14]]
    assert from_xyxy(np.array([2.0, 4, 8, 14]), box_format).tolist() == box


def test_the_settings_know_the_same_formats():
    assert get_args(settings.BoxFormat) == BOX_FORMATS


def test_one_stray_value_changes_no_units():
    boxes = np.array([[0.1, 0.2, 1.04, 40], [0, 9, 30, 40], [0, 0, 30, 40], [np.nan] * 4])
    assert are_relative(boxes).tolist() == [True, False, False, False]
    assert are_pixels(boxes).tolist() == [False, True, False, False]


def test_a_batch_is_read_as_its_source_was():
    def batch(*boxes):
        return DetectionBatch(STACK[:1], [{"boxes": np.array(boxes, float)}])

    source, ambiguous = ConventionInference(), batch([1, 1, 10, 10])
    source.add(batch([20, 20, 5, 5], [1, 1, 9, 9], [30, 9, 8, 8]).objects())
    assert ambiguous.objects().corners.tolist() == [[1, 1, 10, 10]]
    assert ambiguous.objects(source).corners.tolist() == [[1, 1, 11, 11]]


@pytest.mark.parametrize(
    "data",
    [
        (STACK, [0, 1]),
        {"inputs": list(STACK)},
        [{"image": image} for image in STACK],
        [{"image": image.transpose(1, 2, 0)} for image in STACK],
    ],
)
def test_finding_images(data):
    assert [image.shape for image in images.find_images(data)] == [(3, 32, 48)] * 2


@pytest.mark.parametrize("stack", [STACK.transpose(0, 2, 3, 1), np.zeros((2, 200, 32, 48))])
def test_unusual_channels_count_only_on_request(stack):
    assert images.find_images([stack]) == ()
    assert images.image_sizes(images.find_images([stack], any_channels=True)) == [(32, 48)] * 2


@pytest.mark.parametrize("name", ["UNIT", "BYTES", "IMAGENET", "SYMMETRIC", "CAFFE", "CAFFE_BGR"])
def test_each_usual_normalization_is_recognized(name):
    usual, colors = getattr(images, name), np.random.default_rng(0).random((32, 32, 3))
    assert images.guess_normalization([(colors - usual.mean) / usual.std]) is usual
