"""What the sanitizer costs: time beside a plain step and beside detect_anomaly, and memory.

python benchmarks/overhead.py launch-bound    # a tiny Mask R-CNN, which is all dispatch
python benchmarks/overhead.py resnet          # a real one, with the checks timed directly
python benchmarks/overhead.py memory          # 10,000 steps

Each uses a CUDA device if there is one.
"""

import argparse
import gc
import random
import resource
import statistics
import sys
import time
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detsan

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import kit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP = 4  # the sanitizer watches more operators in its first three steps


class Training:
    """The usual loop, loader included. The rate is 0, so that every round does the same work."""

    def __init__(self, model):
        self.model = model.to(DEVICE).train()
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        self.samples = list(kit.Blocks(16))

    def steps(self, count):
        """Yields after each step."""
        torch.manual_seed(0)
        order = [n % len(self.samples) for n in range(2 * count)]
        for images, targets in kit.loader(self.samples, shuffle=False, sampler=order):
            images = [image.to(DEVICE) for image in images]
            targets = [{key: value.to(DEVICE) for key, value in t.items()} for t in targets]
            loss = sum(self.model(images, targets).values())
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            yield

    def time(self, count):
        """The median seconds of a step."""
        stamps = [clock() for _ in self.steps(WARM_UP + count)][WARM_UP - 1 :]
        return statistics.median(b - a for a, b in pairwise(stamps))


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()  # other processes do not count in it


@contextmanager
def sanitized(checks):
    with detsan.sanitize(checks=checks) as report:
        yield
    assert all(finding.rule == "box-unmatched" for finding in report.findings), report.findings


def side_by_side(training, rounds, steps):
    ways = {
        "plain": nullcontext,
        "plain again": nullcontext,
        "detsan, eager": lambda: sanitized("eager"),
        "detsan, deferred": lambda: sanitized("deferred"),
        "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    }
    seconds = {name: [] for name in ways}
    for _ in range(rounds):
        for name in random.sample(list(ways), len(ways)):
            with ways[name]():
                seconds[name].append(training.time(steps))
    print(f"plain step: {1000 * statistics.median(seconds['plain']):.1f} ms on {DEVICE}")
    for name in list(ways)[1:]:
        ratios = [own / plain for own, plain in zip(seconds[name], seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{name:<18}{middle:.2f} times (quartiles {low:.2f} to {high:.2f})")


class OwnTime:
    """Adds up the time spent in detsan's frames, but not in the work that they wrap."""

    WRAPPERS = ("call", "forward", "backward", "kernel", "next_batch", "loading", "<lambda>")

    def __init__(self):
        self.seconds = 0.0
        self._root = str(Path(detsan.__file__).parent)
        self._outermost = self._since = None

    def __call__(self, frame, event, _):
        if event == "call" and self._outermost is None:
            code = frame.f_code
            if code.co_filename.startswith(self._root) and code.co_name not in self.WRAPPERS:
                self._outermost, self._since = frame, time.perf_counter()
        elif event == "return" and frame is self._outermost:
            self.seconds += time.perf_counter() - self._since
            self._outermost = None


def timed_directly(training, steps):
    """The profiler slows our Python, so this is an upper bound."""
    plain = training.time(steps)
    print(f"plain step: {1000 * plain:.0f} ms on {DEVICE}")
    for checks in ("eager", "deferred"):
        own = OwnTime()
        with sanitized(checks):
            for step, _ in enumerate(training.steps(WARM_UP + steps), 1):
                sys.setprofile(own if WARM_UP <= step < WARM_UP + steps else None)
        share = own.seconds / steps / plain
        print(f"detsan, {checks:<10}{1000 * own.seconds / steps:.1f} ms, {share:.2%} of the step")


def memory(training, steps):
    with sanitized("deferred"):
        for step, _ in enumerate(training.steps(steps), 1):
            if step % (steps // 10) == 0:
                gc.collect()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(f"step {step:>6}: peak {peak:.1f} MB, {len(gc.get_objects()):,} objects")


def resnet_mask_rcnn():
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    return MaskRCNN(backbone, kit.NUM_CLASSES, 256, 344, box_batch_size_per_image=64)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["launch-bound", "resnet", "memory"])
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.what == "launch-bound":
        side_by_side(Training(kit.mask_rcnn()), options.rounds, steps=12)
    elif options.what == "memory":
        memory(Training(kit.mask_rcnn()), 10_000)
    elif DEVICE.type == "cuda":  # there, time in Python says little about time on the device
        side_by_side(Training(resnet_mask_rcnn()), options.rounds, steps=12)
    else:
        timed_directly(Training(resnet_mask_rcnn()), steps=6)
