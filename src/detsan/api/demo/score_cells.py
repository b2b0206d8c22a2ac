"""A small detector that learns well and scores 0. It has one bug, and does not import detsan."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss
from torch.utils.data import DataLoader
from torchvision.ops import Conv2dNormActivation, box_convert, masks_to_boxes, nms
from torchvision.transforms.functional import pil_to_tensor, to_tensor

STRIDE = 4
POINTS = (torch.cartesian_prod(torch.arange(32), torch.arange(32)).flip(1) + 0.5) * STRIDE


def load(file: Path) -> tuple[Tensor, dict[str, Tensor]]:
    id_map = pil_to_tensor(Image.open(file.parent.parent / "masks" / file.name))
    boxes = masks_to_boxes(id_map == id_map.unique()[1:, None, None])
    return to_tensor(Image.open(file)), {"boxes": boxes + torch.tensor([0, 0, 1, 1])}


def loss_of(cells: Tensor, boxes: Tensor) -> Tensor:
    """Each point near a cell's center predicts a score, and its distances to the box's sides."""
    distances, nearest = torch.cdist(POINTS, (boxes[:, :2] + boxes[:, 2:]) / 2).min(1)
    is_center, target = distances < STRIDE, boxes[nearest]
    sides = torch.cat([POINTS - target[:, :2], target[:, 2:] - POINTS], 1) / 8
    loss = binary_cross_entropy_with_logits(cells[:, 0], is_center.float())
    return 4 * loss + l1_loss(cells[is_center, 1:], sides[is_center])


def detect(cells: Tensor) -> list[tuple[list[float], float]]:
    boxes = torch.cat([POINTS - 8 * cells[:, 1:3], POINTS + 8 * cells[:, 3:]], 1)
    scores = cells[:, 0].sigmoid()
    kept = nms(boxes, scores, 0.3)[:30]
    return list(zip(boxes[kept].tolist(), scores[kept].tolist(), strict=True))


def ground_truth(samples: list[Any]) -> COCO:
    records = [
        {"image_id": n, "category_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for n, (_, target) in enumerate(samples)
        for box in box_convert(target["boxes"], "xyxy", "xywh").tolist()
    ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n, "width": 128, "height": 128} for n in range(len(samples))],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [record | {"id": n} for n, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco


@torch.no_grad()
def evaluate(model: nn.Module, samples: list[Any]) -> float:
    results = [
        {"image_id": n, "category_id": 1, "bbox": box, "score": score}  # the bug: these are corners
        for n, (image, _) in enumerate(samples)
        for box, score in detect(model.eval()(image[None])[0].T)
    ]
    with redirect_stdout(io.StringIO()):
        coco = ground_truth(samples)
        scorer = COCOeval(coco, coco.loadRes(results), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return float(scorer.stats[0])


def train(model: nn.Module, samples: Any) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(samples, 4, shuffle=True, collate_fn=lambda b: tuple(zip(*b, strict=True)))
    for epoch in range(4):
        for images, targets in loader:
            outputs = model(torch.stack(images)).transpose(1, 2)
            losses = map(loss_of, outputs, [target["boxes"] for target in targets])
            loss = torch.stack(list(losses)).mean()
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        print(f"epoch {epoch}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = [Conv2dNormActivation(n, 16, stride=s) for n, s in ((3, 2), (16, 2), (16, 1), (16, 1))]
    model = nn.Sequential(*layers, nn.Conv2d(16, 5, 3, padding=1), nn.Flatten(2))
    train(model, list(map(load, sorted(Path("cells/train/images").iterdir()))))
    held_out = list(map(load, sorted(Path("cells/val/images").iterdir())))
    print(f"AP {evaluate(model, held_out):.3f}")
