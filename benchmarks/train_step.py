"""Time a training step of our Mask R-CNN under the sanitizer, and of stock torchvision's.

    python benchmarks/train_step.py [--rounds N] [--own-proposals]

Both are a ResNet-18 FPN with torchvision's heads and the same weights, on two images of 320 px.
It runs on one CPU thread, and skips bfloat16 if the CPU lacks it. Exits 1 if a target is missed.

Every variant runs its RPN, but its RoI heads then get the proposals of stock float32. Otherwise two
scores that differ in their last digit can swap places, the sampler picks other RoIs, and both the
loss and the work change by chance. `--own-proposals` shows by how much.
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
from detsan.training.models import HUB, BackboneChoice, Target
from detsan.training.models.rcnn.detector import RCNNConfig

SIDE, OBJECTS, CLASSES = 320, 7, 3  # COCO has about seven objects per image
WARM_UP = 1


@dataclass(frozen=True)
class Variant:
    ours: bool
    bf16: bool
    min_speedup: float = 0.0  # over stock float32
    max_loss_change: float = float("inf")  # as a fraction of stock float32's

    def __str__(self) -> str:
        return f"{'detsan' if self.ours else 'stock'}, {'bf16' if self.bf16 else 'float32'}"


STOCK = Variant(ours=False, bf16=False)
VARIANTS = (
    STOCK,
    Variant(ours=True, bf16=False, min_speedup=1.1, max_loss_change=1e-4),
    Variant(ours=False, bf16=True),
    Variant(ours=True, bf16=True, min_speedup=2.0, max_loss_change=0.01),
)


class Step(NamedTuple):
    seconds: float
    loss: float
    proposals: list[np.ndarray]


class Proposals:
    """An RPN hook that records its proposals, and replaces them with `override` if that is set."""

    def __init__(self) -> None:
        self.made: list[np.ndarray] = []
        self.override: list[np.ndarray] = []

    def __call__(self, module: nn.Module, inputs: object, output: tuple) -> tuple:
        boxes, losses = output
        self.made = [own.float().numpy() for own in boxes]
        return list(map(torch.from_numpy, self.override)) or boxes, losses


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


def run_steps(variant: Variant, connection: Connection) -> None:
    """Take one step per seed received. The learning rate is 0, so the weights stay the same."""
    model = build(variant.ours).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, 0.0, 0.9, weight_decay=1e-4, fused=variant.ours or None)
    proposals = Proposals()
    (model.network if variant.ours else model).rpn.register_forward_hook(proposals)
    with detsan.sanitize() if variant.ours else nullcontext():
        for seed, proposals.override in iter(connection.recv, None):
            torch.manual_seed(seed)
            images, targets = zip(
                *(sample(0 if variant.ours else 1) for _ in range(2)), strict=True
            )
            start = time.process_time()  # other processes do not count in it
            with torch.autocast("cpu", torch.bfloat16, enabled=variant.bf16):
                loss = sum(model(list(images), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            connection.send(Step(time.process_time() - start, loss.item(), proposals.made))


def side_by_side(
    variants: list[Variant], rounds: int, *, own_proposals: bool
) -> dict[Variant, list[Step]]:
    """Run one process per variant, in turn, so that a busy machine slows them all equally."""
    processes = multiprocessing.get_context("fork")
    pipes, steps = {}, {variant: [] for variant in variants}
    for variant in variants:
        pipes[variant], connection = processes.Pipe()
        processes.Process(target=run_steps, args=(variant, connection), daemon=True).start()
        connection.close()  # so that a process that fails is not waited for
    for seed in range(WARM_UP + rounds):
        override = []
        for variant in (STOCK, *random.sample(variants[1:], len(variants) - 1)):
            pipes[variant].send((seed, override))
            steps[variant].append(pipes[variant].recv())
            override = [] if own_proposals else steps[STOCK][-1].proposals
    for pipe in pipes.values():
        pipe.send(None)
    return {variant: own[WARM_UP:] for variant, own in steps.items()}


def report(variant: Variant, steps: list[Step], stock_steps: list[Step]) -> bool:
    pairs = list(zip(steps, stock_steps, strict=True))
    low, speed, high = statistics.quantiles(stock.seconds / own.seconds for own, stock in pairs)
    change = max(abs(own.loss / stock.loss - 1) for own, stock in pairs)
    met = speed >= variant.min_speedup and change <= variant.max_loss_change
    status = "" if not variant.ours else "ok" if met else "MISSED"
    print(
        f"{status:<7}{variant!s:<17}{statistics.median(step.seconds for step in steps):.2f} s, "
        f"{speed:.2f} times as fast (quartiles {low:.2f} to {high:.2f}), "
        f"loss within {change:.1e} of stock float32's"
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--own-proposals", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    variants = [variant for variant in VARIANTS if has_bf16 or not variant.bf16]
    steps = side_by_side(variants, args.rounds, own_proposals=args.own_proposals)
    met = [report(variant, own, steps[STOCK]) for variant, own in steps.items()]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
