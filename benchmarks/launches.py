"""Kernel launches and host waits of a steady training step, plain and under the sanitizer.

python benchmarks/launches.py                  # every model whose library is installed
python benchmarks/launches.py tiny --by-line   # and the lines of detsan that cause them

These are counts on the simulated CUDA device of tests/fakecuda, and not times on a GPU.
"""

import argparse
import os
import sys
from collections import Counter, namedtuple
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.setdefault("FAKECUDA_DEVICES", "1")
os.environ["HF_HUB_OFFLINE"] = os.environ["YOLO_OFFLINE"] = "1"

import fakecuda
import kit
import torch
import torch.nn.functional as F
import yolo_kit
from gpu_kit import on_gpu
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import box_convert, generalized_box_iou

import detsan

WARM_UP = 16  # the sanitizer looks at more in its first steps
MEASURED = 5
PACKAGE = str(Path(detsan.__file__).parent) + os.sep

Trainer = namedtuple("Trainer", "model samples collate loss")  # every batch is `samples`
Step = namedtuple("Step", "launches waits")  # each by line


def torchvision_trainer(model):
    return Trainer(model, kit.Blocks(2), kit.collate, lambda batch: sum(model(*batch).values()))


def tiny():
    return torchvision_trainer(kit.mask_rcnn())


def resnet50():
    sizes = {"min_size": kit.HEIGHT, "max_size": kit.WIDTH, "box_batch_size_per_image": 16}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=kit.NUM_CLASSES, **sizes)
    return torchvision_trainer(model)


class SetPredictor(nn.Module):
    """A transformer with ten queries."""

    def __init__(self, width=16):
        super().__init__()
        self.backbone, self.queries = kit.backbone(), nn.Embedding(10, width)
        self.transformer = nn.Transformer(width, 2, 2, 2, 32, batch_first=True)
        self.classes, self.boxes = nn.Linear(width, yolo_kit.NUM_CLASSES + 1), nn.Linear(width, 4)

    def forward(self, images):
        tokens = self.backbone(images).flatten(2).transpose(1, 2)
        states = self.transformer(tokens, self.queries.weight.repeat(len(images), 1, 1))
        return {"pred_logits": self.classes(states), "pred_boxes": self.boxes(states).sigmoid()}


class SetLoss(nn.Module):
    """Class, L1 and GIoU losses, after matching queries to objects on the host."""

    def forward(self, outputs, targets):
        logits, boxes = outputs["pred_logits"], outputs["pred_boxes"]
        true_labels, true_boxes = (torch.cat([t[k] for t in targets]) for k in ("labels", "boxes"))
        image = torch.cat([torch.full((len(t["labels"]),), n) for n, t in enumerate(targets)])
        with torch.no_grad():
            distance = (boxes[:, :, None] - true_boxes).abs().sum(-1)
            cost = (distance - logits.softmax(-1)[:, :, true_labels]).cpu()
        query = cost[image, :, torch.arange(len(image))].argmin(1)
        classes = logits.new_full(logits.shape[:2], yolo_kit.NUM_CLASSES, dtype=torch.long)
        classes[image, query] = true_labels
        matched = boxes[image, query]
        corners = [box_convert(each, "cxcywh", "xyxy") for each in (matched, true_boxes)]
        return {
            "loss_ce": F.cross_entropy(logits.transpose(1, 2), classes),
            "loss_bbox": F.l1_loss(matched, true_boxes),
            "loss_giou": (1 - generalized_box_iou(*corners).diag()).mean(),
        }


def collate_dicts(label_key):
    def collate(samples):
        images, tables = zip(*samples, strict=True)
        return torch.stack(images), [{label_key: t[:, 0].long(), "boxes": t[:, 1:]} for t in tables]

    return collate


def detr():
    model, criterion = SetPredictor(), SetLoss()

    def loss(batch):
        return sum(criterion(model(batch[0]), batch[1]).values())

    return Trainer(model, yolo_kit.GridBlocks(4), collate_dicts("labels"), loss)


def grid_loss(output, rows):
    image, row, column = yolo_kit.cells(rows)
    predicted, has_object = output[image, :, row, column], torch.zeros_like(output[:, 0])
    has_object[image, row, column] = 1
    return (
        F.binary_cross_entropy_with_logits(output[:, 0], has_object)
        + F.mse_loss(predicted[:, 1:5].sigmoid(), rows[:, 2:])
        + F.cross_entropy(predicted[:, 5:], rows[:, 1].long())
    )


def yolo_table():
    model = yolo_kit.Detector(grid_loss)
    return Trainer(model, yolo_kit.GridBlocks(4), yolo_kit.collate, lambda batch: model(*batch))


def ultralytics():
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    def collate(samples):
        images, rows = yolo_kit.collate(samples)
        return {"img": images, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}

    model = DetectionModel("yolo11n.yaml", nc=yolo_kit.NUM_CLASSES, verbose=False)
    model.args, model.nc = get_cfg(), yolo_kit.NUM_CLASSES
    return Trainer(model, yolo_kit.GridBlocks(4), collate, lambda batch: model(batch)[0].sum())


def transformers():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage4"])
    config = DetrConfig(backbone_config=backbone, num_labels=yolo_kit.NUM_CLASSES, num_queries=10)
    model = DetrForObjectDetection(config)

    def loss(batch):
        return model(pixel_values=batch[0], labels=batch[1]).loss

    return Trainer(model, yolo_kit.GridBlocks(2), collate_dicts("class_labels"), loss)


MODELS = {f.__name__: f for f in (tiny, resnet50, detr, yolo_table, ultralytics, transformers)}
OPTIONAL = ("ultralytics", "transformers")


def median_step(build, warm_up):
    """The median hides the checks that run ever more rarely. With a rate of 0, steps are alike."""
    torch.manual_seed(0)
    model, samples, collate, loss = build()
    optimizer = torch.optim.SGD(model.cuda().train().parameters(), lr=0.0, momentum=0.9)
    batches = [range(len(samples))] * (warm_up + MEASURED)
    steps = []
    for batch in on_gpu(DataLoader(samples, batch_sampler=batches, collate_fn=collate)):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
        steps.append(Step(+fakecuda.launches, +fakecuda.waits))
        fakecuda.launches.clear()
        fakecuda.waits.clear()
    steady = sorted(steps[warm_up:], key=lambda step: (step.launches.total(), step.waits.total()))
    return steady[MEASURED // 2]


def compare(name, by_line):
    plain = median_step(MODELS[name], warm_up=1)
    with detsan.sanitize(bundles=False) as report:
        watched = median_step(MODELS[name], WARM_UP)
    before, after = plain.launches.total(), watched.launches.total()
    print(
        f"{name:<14}launches {before:>5} to {after:>5} ({after / before - 1:+.1%})    "
        f"waits {plain.waits.total():>3} to {watched.waits.total():>3}",
        flush=True,
    )
    assert not fakecuda.total("strays"), "a kernel ran that the simulation does not count"
    assert all(finding.rule != "check-failed" for finding in report.findings)
    if by_line:
        for kind, counts in zip(Step._fields, watched, strict=True):
            ours = Counter({line: n for line, n in counts.items() if line.startswith(PACKAGE)})
            for line, count in ours.most_common():
                print(f"{count:>8} {kind:<10}{line.removeprefix(PACKAGE)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--by-line", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")
    for name in options.models or MODELS:
        if name in OPTIONAL and not find_spec(name):
            print(f"{name:<14}not installed")
        else:
            compare(name, options.by_line)
