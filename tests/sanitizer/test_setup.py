import os
import resource
from types import SimpleNamespace

import kit
import pytest
import yolo_kit
from scripts import only, watch
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d


class AlwaysEvaluating(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def with_norm(norm):
    model = kit.faster_rcnn()
    model.backbone.insert(1, norm)
    return watch(lambda: kit.fit(model, kit.loader(kit.Blocks(4))))


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, AlwaysEvaluating])
def test_frozen_normalisation_needs_statistics(norm):
    assert "backbone.1" in only(with_norm(norm(16)), "frozen-norm-untrained", "warning").message
    trained = norm(16)
    trained.running_var.uniform_(0.5, 2)
    assert not with_norm(trained)


def test_live_normalisation_may_start_from_nothing():
    assert not with_norm(nn.BatchNorm2d(16))


def test_data_parallel_with_lists_of_images():
    model = nn.DataParallel(kit.faster_rcnn())
    only(watch(lambda: kit.fit(model, kit.loader(kit.Blocks(4)))), "data-parallel-scatter")


def test_data_parallel_with_a_flat_table_but_not_with_images_alone():
    images, rows = next(iter(yolo_kit.loader(yolo_kit.GridBlocks())))
    model = nn.DataParallel(yolo_kit.Detector(lambda output, rows: output.mean()))
    assert "flat" in only(watch(lambda: model(images, rows)), "data-parallel-scatter").message
    assert not watch(lambda: nn.DataParallel(yolo_kit.network())(images))


def first_batch(**options):
    return watch(lambda: next(iter(kit.loader(kit.Blocks(), 4, num_workers=1, **options))))


def test_too_little_shared_memory(monkeypatch):
    # A test cannot remount /dev/shm.
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=512, f_frsize=4096))
    assert not first_batch(prefetch_factor=2)
    assert "/dev/shm" in only(first_batch(prefetch_factor=4), "loader-resources").message


def test_too_few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, limits[1]))
    try:
        assert not first_batch(prefetch_factor=30)
        assert "limit is 500" in only(first_batch(prefetch_factor=32), "loader-resources").message
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_anchors_that_do_not_match_the_levels():
    model = kit.faster_rcnn()
    model.rpn.anchor_generator = AnchorGenerator(((16,), (32,)), ((1.0,), (1.0,)))
    findings = watch(lambda: kit.fit(model, kit.loader(kit.Blocks())), raises=[AssertionError])
    assert "No sample is at fault" in only(findings, "model-config", "error").notes[0]
