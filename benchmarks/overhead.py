"""What the sanitizer costs: time beside a plain step and beside detect_anomaly, and memory.

python benchmarks/overhead.py launch-bound    # a tiny Mask R-CNN, which is all dispatch
python benchmarks/overhead.py resnet          # a real one, with the checks timed directly
python benchmarks/overhead.py resnet50-amp    # ResNet-50 at 800 px in fp16, meant for a GPU
python benchmarks/overhead.py memory          # 10,000 steps
python benchmarks/overhead.py loader          # per sample, with no model
python benchmarks/overhead.py many-weights    # a model of 8,000 parameter tensors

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
from functools import partial
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import fakecuda
import kit
import torch
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detsan
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.internals import Kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP = 16  # the sanitizer looks at more in its first steps
MIN_ROUNDS = 3  # for quartiles
EXPECTED_RULES = {"box-unmatched", "learning-rate-stalled"}  # of random weights and a rate of 0


class Ready(kit.Blocks):
    """Samples that take no time to load."""

    SAMPLES = tuple(kit.Blocks(16))

    def __getitem__(self, index):
        image, target = self.SAMPLES[index % len(self.SAMPLES)]
        return image.detach(), dict(target)


DATASET = Ready if "--ready" in sys.argv else kit.Blocks


class Training:
    """The usual loop, loader included. The rate is 0, so that every round does the same work."""

    def __init__(self, model, amp=False):
        self.model, self.amp = model.to(DEVICE).train(), amp
        # A low scale never overflows, which detect_anomaly would take for an error.
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=16.0, enabled=amp)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def steps(self, count):
        """Yields after each step."""
        torch.manual_seed(0)
        for images, targets in kit.loader(DATASET(2 * count), shuffle=False):
            images = [image.to(DEVICE) for image in images]
            targets = [{key: value.to(DEVICE) for key, value in t.items()} for t in targets]
            with torch.autocast(DEVICE.type, torch.float16) if self.amp else nullcontext():
                loss = sum(self.model(images, targets).values())
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            yield

    def time(self, count):
        """The median seconds of a step."""
        stamps = [clock() for _ in self.steps(WARM_UP + count)][WARM_UP - 1 :]
        return statistics.median(b - a for a, b in pairwise(stamps))


def device_name():
    if fakecuda.is_active():
        return "a simulated device, whose times say nothing about a GPU"
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"


def clock():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()  # other processes do not count in it


@contextmanager
def sanitized(checks):
    with detsan.sanitize(checks=checks) as report:
        yield
    assert {finding.rule for finding in report.findings} <= EXPECTED_RULES


@contextmanager
def bare_kernels():
    """The guarded operators pass through Python, and nothing is checked."""
    kernels = Kernels()
    for name in (*table.ATEN, *table.TORCHVISION):
        kernels.after(name, print)
        kernels.remove(name, print)  # the kernel stays, without a hook
    yield
    kernels.close()


WAYS = {
    "plain": nullcontext,
    "plain again": nullcontext,
    "bare kernels": bare_kernels,
    "detsan, eager": lambda: sanitized("eager"),
    "detsan, deferred": lambda: sanitized("deferred"),
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
}


def detector_steps(build, amp=False):
    return Training(build(), amp).steps(10**6)


def take_turns(way, start_training, turns):
    """One endless training, which runs a few steps whenever it is asked to."""
    torch.set_num_threads(1)
    with WAYS[way]():
        steps = start_training()
        for _ in range(WARM_UP):
            next(steps)
        turns.send(None)
        while turns.recv():
            next(steps)  # the caches were another process's
            start = clock()
            next(steps), next(steps)
            turns.send((clock() - start) / 2)


def side_by_side(start_training, rounds, limit_s):
    """A process for each way, and short turns, so that a busy machine slows them all alike."""
    processes = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "fork")
    pipes, seconds = {}, {way: [] for way in WAYS}
    for way in WAYS:
        pipes[way], turns = processes.Pipe()
        processes.Process(target=take_turns, args=(way, start_training, turns), daemon=True).start()
        turns.close()  # so that waiting for a process that has died raises EOFError
    for pipe in pipes.values():
        pipe.recv()  # it has warmed up
    deadline = time.monotonic() + limit_s
    for done in range(rounds):
        if done >= MIN_ROUNDS and time.monotonic() > deadline:
            break
        for way in random.sample(list(WAYS), len(WAYS)):
            pipes[way].send(True)
            seconds[way].append(pipes[way].recv())
    for pipe in pipes.values():
        pipe.send(False)
    step_ms, count = 1000 * statistics.median(seconds["plain"]), len(seconds["plain"])
    print(f"plain step: {step_ms:.1f} ms on {device_name()}, over {count} turns")
    for way in list(WAYS)[1:]:
        ratios = [own / plain for own, plain in zip(seconds[way], seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{way:<18}{middle:.2f} times (quartiles {low:.2f} to {high:.2f})")


class OwnTime:
    """Adds up the time spent in detsan's frames, but not in the work that they wrap."""

    WRAPPERS = (
        *("call", "forward", "backward", "step", "kernel"),
        *("next_batch", "loading", "_fetch", "<lambda>"),
    )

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


def in_turns(measure, rounds=9):
    """The median CPU seconds of `measure`, plain and in each mode."""
    seconds = {way: [] for way in ("plain", "detsan, eager", "detsan, deferred")}
    for _ in range(rounds):
        for way, own in seconds.items():
            with WAYS[way]():
                own.append(measure())
    return {way: statistics.median(own) for way, own in seconds.items()}


def loader_cost(batch_size=16, batches=200):
    """Samples that take no time to load. In training, detsan also checks the loader's targets."""
    weight = torch.zeros((), requires_grad=True)

    def measure(trains):
        stamps = []
        for _ in kit.loader(Ready(batch_size * batches), batch_size):
            if trains:
                weight.square().backward()
            stamps.append(clock())
        return (stamps[-1] - stamps[0]) / (batch_size * (batches - 1))

    for trains in (False, True):
        print("training an unknown model" if trains else "loading alone")
        for way, own in in_turns(partial(measure, trains)).items():
            print(f"{way:<18}{1e6 * own:.0f} microseconds per sample")


class ManyWeights(torch.nn.Module):
    """So little arithmetic that the step is nearly all bookkeeping for its 8,000 tensors."""

    def __init__(self):
        super().__init__()
        self.rows = torch.nn.ParameterList(torch.rand(4) for _ in range(8000))

    def forward(self, inputs):
        return torch.stack(list(self.parameters())) @ inputs


def many_weights_steps():
    model, inputs = ManyWeights().to(DEVICE), torch.rand(4, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    while True:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        yield


def resnet_mask_rcnn():
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    return MaskRCNN(backbone, kit.NUM_CLASSES, 256, 344, box_batch_size_per_image=64)


def resnet50_mask_rcnn(side):
    """torchvision's model as it comes, with random weights so that nothing is downloaded."""
    torch.manual_seed(0)
    return maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=kit.NUM_CLASSES, min_size=side)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "what",
        choices=["launch-bound", "resnet", "resnet50-amp", "memory", "loader", "many-weights"],
    )
    parser.add_argument("--ready", action="store_true")
    parser.add_argument("--rounds", type=int, default=201)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="end the rounds early")
    parser.add_argument("--side", type=int, default=800, help="shorter side for resnet50-amp")
    options = parser.parse_args()
    torch.set_num_threads(1)
    compare = partial(side_by_side, rounds=options.rounds, limit_s=options.seconds)
    if options.what == "launch-bound":
        compare(partial(detector_steps, kit.mask_rcnn))
    elif options.what == "resnet50-amp":
        build = partial(resnet50_mask_rcnn, options.side)
        compare(partial(detector_steps, build, amp=True))
    elif options.what == "memory":
        memory(Training(kit.mask_rcnn()), 10_000)
    elif options.what == "loader":
        loader_cost()
    elif options.what == "many-weights":
        compare(many_weights_steps)
    elif DEVICE.type == "cuda":  # there, time in Python says little about time on the device
        compare(partial(detector_steps, resnet_mask_rcnn))
    else:
        timed_directly(Training(resnet_mask_rcnn()), steps=6)
