import numpy as np
import pytest
import torch

from detsan.training.models import BackboneChoice, ObjectSizes
from detsan.training.models.yolo.detector import TimmConfig, YOLOConfig, fit_anchors
from detsan.training.models.yolo.head import Scale
from detsan.training.models.yolo.loss import LossConfig

SCALES = (
    Scale(8, ((10, 13), (16, 30))),
    Scale(16, ((30, 61), (40, 30))),
    Scale(32, ((90, 70), (70, 90))),
)
LOSSES = [LossConfig(), LossConfig("diou", 0.3, None, True)]


def build(loss):
    torch.manual_seed(0)
    network = TimmConfig(BackboneChoice("test_resnet", pretrained=False), SCALES, (16, 16, 16), 1)
    return YOLOConfig(network, loss, voting_iou=0.6).build(class_count=2)


def target(*boxes, **more):
    return {
        "boxes": torch.tensor(boxes).float().view(-1, 4),
        "labels": torch.ones(len(boxes)).long(),
    } | more


def objectness_gradients(model, images, targets):
    """For each scale, (B, anchors, H, W)."""
    maps = []

    def keep(module, inputs, outputs):
        for each in outputs:
            each.retain_grad()
            maps.append(each)

    model.network.register_forward_hook(keep)
    sum(model(images, targets).values()).backward()
    return [each.grad.unflatten(1, (2, 7))[:, :, 4] for each in maps]


@pytest.mark.parametrize("loss", LOSSES)
def test_background_in_an_ignore_region_gives_exactly_no_gradient_at_any_scale(loss):
    region = torch.zeros(90, 120, dtype=torch.bool)
    region[10:45, 70:101] = True  # on no cell's edge
    images = [torch.rand(3, 90, 120), torch.rand(3, 96, 100)]
    gradients = objectness_gradients(build(loss), images, [target(ignore=region), target()])
    for (stride, _), gradient in zip(SCALES, gradients, strict=True):
        inside = torch.zeros_like(gradient, dtype=torch.bool)
        inside[0, :, 10 // stride : 44 // stride + 1, 70 // stride : 100 // stride + 1] = True
        assert torch.equal(gradient == 0, inside)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_labeled_object_in_an_ignore_region_still_gives_a_gradient(loss):
    everywhere = torch.ones(64, 64, dtype=torch.bool)
    targets = [target((20, 20, 30, 33), ignore=everywhere)] * 2
    finest, *_ = objectness_gradients(build(loss), [torch.rand(3, 64, 64)] * 2, targets)
    assert finest[0, 0, 3, 3] < 0
    assert finest[0].count_nonzero() <= 2


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_it_learns_boxes_in_the_images_own_pixels(loss):
    images, boxes = (
        [torch.zeros(3, 50, 90), torch.zeros(3, 70, 40)],
        [(52, 8, 88, 40), (4, 31, 18, 58)],
    )
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        image[:, top:bottom, left:right] = 1
    model = build(loss)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for _ in range(120):
        optimizer.zero_grad()
        sum(model(images, list(map(target, boxes))).values()).backward()
        optimizer.step()
        schedule.step()
    with torch.inference_mode():
        for detections, box in zip(model.eval().detect(images), boxes, strict=True):
            assert detections.labels[0] == 1
            assert detections.boxes_xyxy[0].tolist() == pytest.approx(box, abs=2.5)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_is_float32_under_autocast_where_half_would_overflow(loss):
    with torch.autocast("cpu", torch.float16):
        losses = build(loss)([torch.rand(3, 288, 288)], [target((0, 0, 288, 288))])
    assert all(term.dtype == torch.float32 and term.isfinite() for term in losses.values())


def test_anchors_find_a_rare_class_beside_a_common_one():
    rng = np.random.default_rng(0)
    sizes_hw = np.repeat([[50.0, 20], [8, 8], [100, 200]], [1000, 5, 50], axis=0)
    labels = np.repeat([0, 1, 2], [1000, 5, 50])
    sizes = ObjectSizes(
        sizes_hw * rng.uniform(0.97, 1.03, (1055, 2)), np.full(1055, 320.0), labels, 9
    )
    assert np.allclose(fit_anchors(sizes, 3), [(8, 8), (20, 50), (200, 100)], rtol=0.03)
    alike = ObjectSizes(np.full((1, 2), 30.0), np.full(1, 320.0), np.zeros(1, int), 1)
    assert len(set(fit_anchors(alike, 6))) == 6
