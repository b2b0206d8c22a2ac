import copy

import torch
import torch.nn.functional as F
from torch import nn

from detsan.training.models import BackboneChoice, Detections
from detsan.training.models.backbone import FoldedConv
from detsan.training.models.inference import optimize_for_inference
from detsan.training.models.yolo.detector import TimmConfig, YOLOConfig
from detsan.training.models.yolo.head import Scale


def test_an_optimized_detector_gives_the_same_outputs():
    torch.manual_seed(0)
    network = TimmConfig(BackboneChoice("test_resnet"), (Scale(4, ((9, 9),)),), (32,), 1)
    plain, images = YOLOConfig(network).build(class_count=2).eval(), [torch.rand(3, 128, 136)]
    for values in plain.state_dict().values():
        if values.dim() == 1:  # a new norm's statistics would hide a wrong fold
            values.uniform_(0.5, 1.5)
    optimized = optimize_for_inference(copy.deepcopy(plain))
    kinds = set(map(type, optimized.modules()))
    assert not kinds & {FoldedConv, nn.BatchNorm2d}
    found, expected = (detector.predict_slots(images)[0] for detector in (optimized, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_masks_that_are_pasted_together_are_each_their_grid_stretched_over_its_span():
    torch.manual_seed(0)
    spans = torch.tensor([[3, 5, 12, 30], [-6, 190, 9, 215], [0, 0, 200, 200], [20, 8, 61, 14]])
    spans = torch.cat([spans, torch.tensor([[210, 5, 220, 9]])])  # outside the image
    grids = F.pad(torch.rand(5, 6, 6), (1, 1, 1, 1))
    detections = Detections(spans, torch.zeros(5), torch.ones(5), grids, spans.float())
    each = zip(detections.masks((200, 200)), grids, spans.tolist(), strict=True)
    for mask, grid, (x1, y1, x2, y2) in each:
        stretched = F.interpolate(grid[None, None], (y2 - y1, x2 - x1), mode="bilinear")[0, 0]
        canvas = torch.zeros(300, 300, dtype=torch.bool)  # the image, with a margin of 50
        canvas[50 + y1 : 50 + y2, 50 + x1 : 50 + x2] = stretched >= 0.5
        assert torch.equal(mask, canvas[50:250, 50:250])
