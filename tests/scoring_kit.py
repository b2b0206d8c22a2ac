"""A detector that needs no training, and the ways in which scripts score one."""

import kit
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.ops import box_convert

IMAGES = 16
DATA = list(kit.Blocks(IMAGES))
TARGETS = [{key: target[key] for key in ("boxes", "labels")} for _, target in DATA]
_BY_FIRST_PIXEL = {float(image[0, 0, 0]): n for n, (image, _) in enumerate(DATA)}


class Oracle(nn.Module):
    """It knows every image. `change` edits the detections of the image with an index."""

    def __init__(self, change=lambda found, index: None):
        super().__init__()
        self.weight, self.change = nn.Parameter(torch.ones(1)), change

    def forward(self, images):
        if self.training:
            return self.weight.square().sum()
        return [self._detect(image) for image in images]

    def _detect(self, image):
        index = _BY_FIRST_PIXEL[float(image[0, 0, 0])]
        target = TARGETS[index]
        found = {"boxes": target["boxes"] + index % 2 - 0.5, "labels": target["labels"].clone()}
        found["scores"] = torch.tensor([0.9, 0.8, 0.7]) - index / 200
        self.change(found, index)
        return {key: value.to(image.device) for key, value in found.items()}


def as_centres(found, _):
    found["boxes"] = box_convert(found["boxes"], "xyxy", "cxcywh")


def as_corners(found, _):
    """They are corners once `records` has converted them."""
    found["boxes"] = box_convert(found["boxes"], "xywh", "xyxy")


def from_zero(found, _):
    found["labels"] -= 1


def swapped(found, _):
    found["labels"] = 3 - found["labels"]


def halved(found, _):
    found["boxes"] /= 2


def lost(found, _):
    found["boxes"] = torch.tensor([[1.0, 90, 4, 94], [60, 88, 63, 95], [120, 1, 126, 4]])


def only_in(indices):
    def change(found, index):
        if index not in indices:
            found.update({key: value[:0] for key, value in found.items()})

    return change


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(steps):
        optimizer.zero_grad()
        model.train()([DATA[0][0]]).backward()
        optimizer.step()
    return model


@torch.no_grad()
def predict(model, indices=range(IMAGES), data=DATA, device="cpu"):
    """The detections, by image id."""
    found = []
    for images, _ in kit.loader(data, 4, shuffle=False, sampler=list(indices)):
        found += model.eval()([image.to(device) for image in images])
    return {index + 1: each for index, each in zip(indices, found, strict=True)}


def records(found, box_format="xywh"):
    return [
        {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
        for image_id, each in found.items()
        for box, label, score in zip(
            box_convert(each["boxes"], "xyxy", box_format).tolist(),
            each["labels"].tolist(),
            each.get("scores", each["labels"]).tolist(),
            strict=True,
        )
    ]


def annotations():
    objects = records(dict(enumerate(TARGETS, 1)))
    return {
        "info": {},
        "images": [{"id": n + 1, "height": kit.HEIGHT, "width": kit.WIDTH} for n in range(IMAGES)],
        "annotations": [
            record | {"id": n, "iscrowd": 0, "area": record["bbox"][2] * record["bbox"][3]}
            for n, record in enumerate(objects, 1)
        ],
        "categories": [{"id": 1, "name": "green"}, {"id": 2, "name": "blue"}],
    }


def ground_truth():
    truth = COCO()
    truth.dataset = annotations()
    truth.createIndex()
    return truth


def score(results, iou_type="bbox", truth=None, **params):
    truth = truth or ground_truth()
    evaluator = COCOeval(truth, truth.loadRes(results), iou_type)  # blame
    vars(evaluator.params).update(params)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator
