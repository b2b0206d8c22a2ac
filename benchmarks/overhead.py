"""What the sanitizer costs: time beside a plain step and beside detect_anomaly, and memory.

python benchmarks/overhead.py launch-bound    # a tiny Mask R-CNN, which is all dispatch
python benchmarks/overhead.py resnet          # a real one, with the checks timed directly
python benchmarks/overhead.py memory          # 10,000 steps

With --ready the samples are made beforehand, so that the step is the model's alone.
Each uses a CUDA device if there is one.
"""

import argparse
import gc
import multiprocessing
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
WARM_UP = 16  # the sanitizer looks at more in its first steps


class Ready(kit.Blocks):
    """Samples that take no time to load."""

    SAMPLES = tuple(kit.Blocks(16))

    def __getitem__(self, index):
        image, target = self.SAMPLES[index % len(self.SAMPLES)]
        return image.detach(), dict(target)


DATASET = Ready if "--ready" in sys.argv else kit.Blocks


class Training:
    """The usual loop, loader included. The rate is 0, so that every round does the same work."""

    def __init__(self, model):
        self.model = model.to(DEVICE).train()
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def steps(self, count):
        """Yields after each step."""
        torch.manual_seed(0)
        for images, targets in kit.loader(DATASET(2 * count), shuffle=False):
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
    assert all(finding.rule == "box-unmatched" for finding in report.findings)


WAYS = {
    "plain": nullcontext,
    "plain again": nullcontext,
    "detsan, eager": lambda: sanitized("eager"),
    "detsan, deferred": lambda: sanitized("deferred"),
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
}


def take_turns(way, build, turns):
    """One endless training, which runs a few steps whenever it is asked to."""
    torch.set_num_threads(1)
    with WAYS[way]():
        steps = Training(build()).steps(10**6)
        for _ in range(WARM_UP):
            next(steps)
        while turns.recv():
            next(steps)  # the caches were another process's
            start = clock()
            next(steps), next(steps)
            turns.send((clock() - start) / 2)


def side_by_side(build, rounds):
    """A process for each way, and short turns, so that a busy machine slows them all alike."""
    processes = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "fork")
    pipes, seconds = {}, {way: [] for way in WAYS}
    for way in WAYS:
        pipes[way], turns = processes.Pipe()
        processes.Process(target=take_turns, args=(way, build, turns), daemon=True).start()
    for _ in range(rounds):
        for way in random.sample(list(WAYS), len(WAYS)):
            pipes[way].send(True)
            seconds[way].append(pipes[way].recv())
    for pipe in pipes.values():
        pipe.send(False)
    print(f"plain step: {1000 * statistics.median(seconds['plain']):.1f} ms on {DEVICE}")
    for way in list(WAYS)[1:]:
        ratios = [own / plain for own, plain in zip(seconds[way], seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{way:<18}{middle:.2f} times (quartiles {low:.2f} to {high:.2f})")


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
    parser.add_argument("--ready", action="store_true")
    parser.add_argument("--rounds", type=int, default=201)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.what == "launch-bound":
        side_by_side(kit.mask_rcnn, options.rounds)
    elif options.what == "memory":
        memory(Training(kit.mask_rcnn()), 10_000)
    elif DEVICE.type == "cuda":  # there, time in Python says little about time on the device
        side_by_side(resnet_mask_rcnn, options.rounds)
    else:
        timed_directly(Training(resnet_mask_rcnn()), steps=6)
