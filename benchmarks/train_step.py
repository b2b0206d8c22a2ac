"""A training step of our Mask R-CNN, under the sanitizer, beside stock torchvision's.

    python benchmarks/train_step.py [--rounds N] [--own-proposals]

Both are a ResNet-18 FPN with torchvision's heads and the same weights, on two images of 320 px.
It runs on one CPU thread, and leaves out bfloat16 where the CPU lacks it. Exits 1 if a target is
missed.

Every way makes its proposals, but its heads are then given those of stock float32. Otherwise two
scores that differ in their last digit can swap places, the sampler draws other regions, and both
the loss and the work change by chance. `--own-proposals` shows by how much.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detsan
from detsan.models import HUB, BackboneChoice, Target
from detsan.models.rcnn.detector import RCNNConfig

SIDE, OBJECTS, CLASSES = 320, 7, 3  # COCO has about seven objects an image
WARM_UP = 1


@dataclass(frozen=True)
class Way:
    ours: bool
    bf16: bool
    least_speed: float = 0.0  # over stock float32
    most_loss_change: float = float("inf")  # as a share of stock float32's

    def __str__(self) -> str:
        return f"{'detsan' if self.ours else 'stock'}, {'bf16' if self.bf16 else 'float32'}"


STOCK = Way(ours=False, bf16=False)
WAYS = (
    STOCK,
    Way(ours=True, bf16=False, least_speed=1.1, most_loss_change=1e-4),
    Way(ours=False, bf16=True),
    Way(ours=True, bf16=True, least_speed=2.0, most_loss_change=0.01),
)


class Step(NamedTuple):
    seconds: float
    loss: float
    proposals: list[np.ndarray]


class Proposals:
    """A hook on the proposer that notes what it made, and hands on `imposed` if there are any."""

    def __init__(self) -> None:
        self.made: list[np.ndarray] = []
        self.imposed: list[np.ndarray] = []

    def __call__(self, module: nn.Module, inputs: object, output: tuple) -> tuple:
        boxes, losses = output
        self.made = [own.float().numpy() for own in boxes]
        return list(map(torch.from_numpy, self.imposed)) or boxes, losses


def build(ours: bool) -> nn.Module:
    torch.manual_seed(0)
    detector = RCNNConfig(BackboneChoice("resnet18.a1_in1k"), masks=True).build(CLASSES, HUB)
    if ours:
        return detector
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3)
    # Ours leaves resizing to the loader. Choosing a size would also use up random numbers.
    stock = MaskRCNN(backbone, CLASSES + 1, _skip_resize=True)
    # The two name their weights differently, but list them in the same order.
    weights = zip(stock.state_dict(), detector.state_dict().values(), strict=True)
    stock.load_state_dict(dict(weights))
    return stock


def sample(first_label: int) -> tuple[Tensor, Target]:
    """Coloured ellipses on noise."""
    image = torch.rand(3, SIDE, SIDE) / 4
    radii = torch.empty(OBJECTS, 2).uniform_(10, 70)
    centres = radii + torch.rand(OBJECTS, 2) * (SIDE - 2 * radii)
    pixels = torch.stack(torch.meshgrid(*[torch.arange(SIDE) + 0.5] * 2, indexing="xy"), -1)
    masks = ((pixels - centres[:, None, None]) / radii[:, None, None]).norm(dim=-1) < 1
    for mask in masks:
        image[:, mask] = torch.rand(3, 1)
    boxes = torch.cat([centres - radii, centres + radii], 1)
    labels = first_label + torch.randint(CLASSES, (OBJECTS,))
    return image, {"boxes": boxes, "labels": labels, "masks": masks.byte()}


def take_turns(way: Way, turns: Connection) -> None:
    """Takes a step for each seed that it is sent. The rate is 0, so the weights stay the same."""
    model = build(way.ours).train()
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(learning, 0.0, 0.9, weight_decay=1e-4, fused=way.ours or None)
    proposals = Proposals()
    (model.network if way.ours else model).rpn.register_forward_hook(proposals)
    with detsan.sanitize() if way.ours else nullcontext():
        for seed, proposals.imposed in iter(turns.recv, None):
            torch.manual_seed(seed)
            images, targets = zip(*(sample(0 if way.ours else 1) for _ in range(2)), strict=True)
            start = time.process_time()  # other processes do not count in it
            with torch.autocast("cpu", torch.bfloat16, enabled=way.bf16):
                loss = sum(model(list(images), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            turns.send(Step(time.process_time() - start, loss.item(), proposals.made))


def side_by_side(ways: list[Way], rounds: int, *, own_proposals: bool) -> dict[Way, list[Step]]:
    """A process for each way, and a step a turn, so that a busy machine slows them all alike."""
    processes = multiprocessing.get_context("fork")
    pipes, steps = {}, {way: [] for way in ways}
    for way in ways:
        pipes[way], turns = processes.Pipe()
        processes.Process(target=take_turns, args=(way, turns), daemon=True).start()
        turns.close()  # so that a process that fails is not waited for
    for seed in range(WARM_UP + rounds):
        imposed = []
        for way in (STOCK, *random.sample(ways[1:], len(ways) - 1)):
            pipes[way].send((seed, imposed))
            steps[way].append(pipes[way].recv())
            imposed = [] if own_proposals else steps[STOCK][-1].proposals
    for pipe in pipes.values():
        pipe.send(None)
    return {way: own[WARM_UP:] for way, own in steps.items()}


def report(way: Way, steps: list[Step], stock_steps: list[Step]) -> bool:
    pairs = list(zip(steps, stock_steps, strict=True))
    low, speed, high = statistics.quantiles(stock.seconds / own.seconds for own, stock in pairs)
    change = max(abs(own.loss / stock.loss - 1) for own, stock in pairs)
    met = speed >= way.least_speed and change <= way.most_loss_change
    verdict = "" if not way.ours else "ok" if met else "MISSED"
    print(
        f"{verdict:<7}{way!s:<17}{statistics.median(step.seconds for step in steps):.2f} s, "
        f"{speed:.2f} times as fast (quartiles {low:.2f} to {high:.2f}), "
        f"loss within {change:.1e} of stock float32's"
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--own-proposals", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    ways = [way for way in WAYS if has_bf16 or not way.bf16]
    steps = side_by_side(ways, given.rounds, own_proposals=given.own_proposals)
    met = [report(way, own, steps[STOCK]) for way, own in steps.items()]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
