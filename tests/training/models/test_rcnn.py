from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.models.detection.roi_heads import project_masks_on_boxes
from torchvision.ops import box_iou

from detsan.training.models import MODELS, BackboneChoice, Detections, ObjectSizes
from detsan.training.models.rcnn.detector import RCNNConfig, _detections, small_rcnn
from detsan.training.models.rcnn.parts import _jittered

SCRATCH = BackboneChoice("resnet10t", pretrained=False)


def build(model):
    sizes_hw = torch.tensor([[20.0, 24.0], [30.0, 28.0]]).numpy()
    sizes = ObjectSizes(sizes_hw, sizes_hw[:, 0] * 0 + 64, torch.tensor([0, 1]).numpy(), 2)
    torch.manual_seed(0)
    return small_rcnn(sizes, SCRATCH, masks=model.masks).build(class_count=2)


def sample(count=2, height=48, width=64):
    boxes = torch.tensor([[2.0, 3, 26, 23], [30, 10, 58, 40]])[:count]
    masks = torch.zeros(count, height, width, dtype=torch.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.int(), strict=True):
        mask[y1:y2, x1:x2] = 1
    target = {"boxes": boxes, "labels": torch.arange(count), "masks": masks}
    return torch.rand(3, height, width), target


@pytest.fixture(params=["mask-rcnn", "faster-rcnn"])
def model(request):
    return MODELS[request.param]


@pytest.mark.parametrize("count", [2, 0])
def test_every_trainable_parameter_gets_a_finite_gradient(model, count):
    detector = build(model)
    image, target = sample(count)
    losses = detector([image, image], [target, target])
    sum(losses.values()).backward()
    assert ("mask" in losses) == model.masks
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.requires_grad)
    assert target["labels"].tolist() == list(range(count))


def test_losses_in_eval_mode_do_not_update_batchnorm(model):
    detector = build(model).eval()
    before = {name: value.clone() for name, value in detector.state_dict().items()}
    assert any("running_mean" in name for name in before)
    image, target = sample()
    assert all(loss.isfinite() for loss in detector([image], [target]).values())
    assert all(torch.equal(before[name], value) for name, value in detector.state_dict().items())
    assert not any(module.training for module in detector.modules())


@pytest.mark.parametrize("size_hw", [(48, 64), (5, 200)])
def test_detections_are_in_the_images_pixels_with_labels_from_zero(model, size_hw):
    with torch.no_grad():
        (detections,) = build(model).eval().detect([torch.rand(3, *size_hw)])
    assert set(detections.labels.tolist()) <= {0, 1}
    assert len(detections.scores)
    assert (detections.boxes_xyxy[:, 2:] <= torch.tensor(size_hw[::-1])).all()
    shapes = [mask.shape for mask in detections.masks(size_hw)]
    assert shapes == [size_hw] * len(detections.scores) * model.masks


def test_jittered_boxes_stay_near_their_objects_and_are_balanced_by_class():
    common, rare = [0.0, 0, 10, 10], [50.0, 50, 90, 60]
    target = {"boxes": torch.tensor([common] * 19 + [rare]), "labels": torch.arange(20) // 19}
    torch.manual_seed(0)
    overlaps, nearest = box_iou(_jittered(target, 1000), torch.tensor([common, rare])).max(1)
    assert 0.35 < overlaps.min() < overlaps.max() < 1
    assert nearest.float().mean() == pytest.approx(0.5, abs=0.05)


def test_pasting_a_mask_inverts_torchvisions_target_crop():
    y, x = torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")
    mask = (x - 14.2).hypot((y - 11.6) * 1.3) < 5
    box = torch.tensor([[8.3, 6.6, 20.9, 17.2]])
    grid = project_masks_on_boxes(mask[None], box, torch.tensor([0]), 28)
    raw = {"boxes": box, "labels": torch.tensor([1]), "scores": torch.ones(1), "masks": grid[None]}
    (pasted,) = _detections(raw).masks((32, 32))
    assert torch.equal(pasted, mask)


def test_resized_detections_keep_masks_and_boxes_together():
    box = torch.tensor([[2.0, 1, 6, 5]])
    detections = Detections(box, torch.zeros(1), torch.ones(1), torch.ones(1, 20, 20), box)
    resized = detections.resized((10, 10), (20, 40))
    (mask,) = resized.masks((20, 40))
    assert resized.boxes_xyxy.tolist() == [[8, 2, 24, 10]]
    assert mask[2:10, 8:24].all()
    assert mask.sum() == 8 * 16


def test_the_full_preset_has_the_shape_of_torchvisions_mask_rcnn():
    def shapes(network):
        return sorted(tuple(p.shape) for p in network.parameters() if p.ndim > 1)

    with torch.device("meta"):
        ours = RCNNConfig(BackboneChoice("resnet50"), masks=True).build(class_count=90).network
        stock = maskrcnn_resnet50_fpn(weights_backbone=None)
    assert shapes(ours) == shapes(stock)
    assert ours.rpn.anchor_generator.sizes == stock.rpn.anchor_generator.sizes


def sampled_boxes(detector, image, target):
    """For the RPN and then the RoI heads: the negative boxes, and the count of positives."""
    rpn, heads, drawn = detector.network.rpn, detector.network.roi_heads, []
    assign, sample_anchors = rpn.assign_targets_to_anchors, rpn.fg_bg_sampler
    select, anchors = heads.select_training_samples, []

    def record_anchors(labels):
        positives, negatives = sample_anchors(labels)
        drawn.append((anchors[0][negatives[0].bool()], positives[0].sum()))
        return positives, negatives

    def record_regions(*arguments):
        regions, _, labels, _ = chosen = select(*arguments)
        drawn.append((regions[0][labels[0] == 0], labels[0].count_nonzero()))
        return chosen

    rpn.assign_targets_to_anchors = lambda boxes, t: anchors.extend(boxes) or assign(boxes, t)
    rpn.fg_bg_sampler, heads.select_training_samples = record_anchors, record_regions
    detector([image], [target])
    return drawn


@pytest.mark.parametrize("ignoring", [True, False])
def test_no_negative_is_sampled_in_an_ignore_region(model, ignoring):
    image, target = sample(height=96, width=128)
    if ignoring:
        target["ignore"] = torch.zeros(96, 128, dtype=torch.bool)
        target["ignore"][:, :64] = True  # over both objects
    drawn = sampled_boxes(build(model), image, target)
    assert len(drawn) == 2
    for negatives, positives in drawn:
        left, right = negatives[:, 0].clamp(min=0), negatives[:, 2].clamp(max=128)
        reaches_in = (64 - left) / (right - left) > 0.3
        assert reaches_in.any() != ignoring
        assert len(negatives)
        assert positives


def test_a_fully_ignored_batch_gives_every_weight_a_zero_gradient(model):
    detector, (image, target) = build(model), sample(count=0)
    target["ignore"] = torch.ones(48, 64, dtype=torch.bool)
    loss = sum(detector([image], [target]).values())
    loss.backward()
    assert loss == 0
    assert not any(p.grad.any() for p in detector.parameters() if p.requires_grad)


class RecordDtypes(TorchFunctionMode):
    """The dtypes that each function gave, and that each of torchvision's operators was given."""

    def __init__(self):
        super().__init__()
        self.seen = defaultdict(set)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = args if "torchvision" in str(function) else ()
        tensors = (t for t in (result, *given) if isinstance(t, torch.Tensor))
        self.seen[function.__name__] |= {t.dtype for t in tensors if t.is_floating_point()}
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_autocast_lowers_only_the_layers(model, dtype):
    detector, (image, target) = build(model).eval(), sample()
    autocast = nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype)
    with autocast, RecordDtypes() as recorded:
        losses = detector([image], [target])
        (detections,) = detector.detect([image])
    sum(losses.values()).backward()

    lowered = {name for name, dtypes in recorded.seen.items() if dtypes - {torch.float32}}
    layers = {"conv2d", "conv_transpose2d", "linear", "batch_norm", "group_norm", "relu", "flatten"}
    between_layers = {"max_pool2d", "avg_pool2d", "interpolate", "add", "add_"}
    assert lowered <= (set() if dtype == torch.float32 else layers | between_layers)
    assert dtype in recorded.seen["conv2d"]
    assert recorded.seen["roi_align"] == recorded.seen["nms"] == {torch.float32}
    assert {t.dtype for t in (*losses.values(), detections.boxes_xyxy, detections.scores)} == {
        torch.float32
    }
    assert all(p.grad.isfinite().all() for p in detector.parameters())
