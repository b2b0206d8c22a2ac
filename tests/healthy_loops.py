"""Healthy training loops, composed at random from the features that real scripts use."""

import copy
import gc
import random
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset

CLASSES, SIDE, WIDTH, GRID = 3, 16, 4, 4

# The first value of each feature is the plain one.
FEATURES = {
    "targets": ["torchvision", "yolo", "detr"],
    "loss": ["outside", "in the model", "in a module", "clamped", "masked NaN"],
    "container": ["dict", "mapping", "dataclass", "namedtuple", "ordered", "keywords"],
    "checkpointing": [None, "reentrant", "non-reentrant", "sequential", "selective"],
    "saved_tensors": [None, "hooks", "on the CPU"],
    "precision": [None, "bfloat16", "float16 with GradScaler"],
    "optimizers": ["SGD", "AdamW", "fused", "one for each part", "replaced", "LBFGS"],
    "closure": [None, "positional", "keyword"],
    "accumulation": [1, 2, 3],
    "backward": ["once", "for each term", "with a gradient penalty", "autograd.grad"],
    "gradients": [None, "clipped", "zeroed in place"],
    "nan_step": [None, "skip the backward pass", "skip the update", "fix the gradients"],
    "state": [None, "batch norm", "dropout", "Python attributes", "hooks", "spectral norm"],
    "loader": ["plain", "shuffled", "list", "prefetching thread", "workers", "persistent workers"],
    "threads": [None, "in a thread", "beside another model"],
    "validation": [None, "no_grad", "inference_mode", "with losses"],
    "temporary_model": [None, "average", "probe", "teacher"],
    "mode": [None, "dispatch", "function"],
    "batch": ["tuple", "with a finalizer", "with a lease", "decoded on demand"],
    "first_pass": [None, "dropped"],
}


def choose_features(seed):
    rng = random.Random(seed)
    chosen = {
        name: rng.choice(values[1:]) if rng.random() < 0.55 else values[0]
        for name, values in FEATURES.items()
    }
    # torch itself does not support these combinations.
    if chosen["optimizers"] == "LBFGS":
        chosen |= {"closure": chosen["closure"] or "positional", "nan_step": None}
    if chosen["closure"]:
        chosen["accumulation"] = 1
        if chosen["precision"] == "float16 with GradScaler":
            chosen["precision"] = "bfloat16"
        if chosen["nan_step"]:
            chosen["nan_step"] = "fix the gradients"
    if chosen["checkpointing"] in ("reentrant", "selective"):
        chosen["backward"] = "once"
    if chosen["precision"] and chosen["backward"] == "with a gradient penalty":
        chosen["backward"] = "once"
    if chosen["loader"] not in ("plain", "shuffled"):  # what these batches print needs one order
        chosen["batch"] = "tuple"
    return chosen


class Squares(Dataset):
    """Images with up to two objects, augmented with all three random generators."""

    def __init__(self, is_random):
        self.is_random = is_random

    def __len__(self):
        return 6

    def __getitem__(self, index):
        image = torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(index))
        if self.is_random:
            image = image * (0.7 + 0.1 * (random.random() + np.random.rand() + torch.rand(())))
        boxes = torch.tensor([[1.0, 2, 7, 9], [8, 6, 15, 14]])[: (1, 2, 0, 1, 2, 2)[index]]
        return image, boxes, (torch.arange(len(boxes)) + index) % CLASSES


def _relative_cxcywh(boxes):
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1) / SIDE


def _as_table(targets):
    """Rows of image, class, cx, cy, w, h."""
    if isinstance(targets, torch.Tensor):
        return targets
    rows = []
    for number, target in enumerate(targets):
        is_detr = "class_labels" in target
        labels = target["class_labels" if is_detr else "labels"][:, None]
        boxes = target["boxes"] if is_detr else _relative_cxcywh(target["boxes"])
        rows.append(torch.cat([torch.full_like(labels, number), labels, boxes], 1))
    return torch.cat(rows)


def collate(layout, samples):
    images = torch.stack([image for image, _, _ in samples])
    if layout == "detr":
        return images, [{"boxes": _relative_cxcywh(b), "class_labels": c} for _, b, c in samples]
    targets = [{"boxes": boxes, "labels": labels} for _, boxes, labels in samples]
    return images, _as_table(targets) if layout == "yolo" else targets


class Lease:
    def __del__(self):
        print("given back")


class Leased(Lease):
    def __init__(self, images, targets):
        self.images, self.targets = images, targets

    def __iter__(self):
        return iter((self.images, self.targets))


class OnDemand(Mapping):
    """A batch that draws a random number whenever a field is read."""

    def __init__(self, images, targets):
        self._fields = {"images": images, "targets": targets}

    def __getitem__(self, key):
        print("decoded", key, random.random())
        return self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


# How each kind of batch is made from images and targets, and how they are taken out again.
BATCHES = {
    "tuple": (lambda *parts: parts, tuple),
    "with a finalizer": (Leased, tuple),
    "with a lease": (lambda *parts: (*parts, Lease()), lambda batch: batch[:2]),
    "decoded on demand": (OnDemand, lambda batch: tuple(batch.values())),
}


class OperatorLog(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func)
        return func(*args, **(kwargs or {}))


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        print(func.__name__)
        return func(*args, **(kwargs or {}))


MODES = {None: nullcontext, "dispatch": OperatorLog, "function": FunctionLog}


def detection_losses(output, targets, style):
    output, table = output.float(), _as_table(targets)
    image, label = table[:, :2].long().T
    column, row = (table[:, 2:4] * GRID).long().T
    matched, is_object = output[image, :, row, column], torch.zeros_like(output[:, 0])
    is_object[image, row, column] = 1
    errors = (matched[:, 1:5].sigmoid() - table[:, 2:]).square()
    if style == "masked NaN":
        errors = torch.cat([errors, torch.full((1, 4), torch.nan)]).nansum(0)
    losses = {
        "loss_object": F.binary_cross_entropy_with_logits(output[:, 0], is_object),
        "loss_box": errors.mean(),
        "loss_class": F.cross_entropy(matched[:, 5:], label),
    }
    return {k: v.clamp(max=1e4) for k, v in losses.items()} if style == "clamped" else losses


class Criterion(nn.Module):
    def forward(self, output, targets):
        return detection_losses(output, targets, "in a module")


class FeatureMap(MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@dataclass(frozen=True)
class FeatureRecord:
    top: torch.Tensor


CONTAINERS = {
    "dict": dict,
    "mapping": FeatureMap,
    "dataclass": FeatureRecord,
    "namedtuple": namedtuple("FeatureTuple", "top"),
    "ordered": OrderedDict,
}


class Normalizer(nn.Module):
    """Its state is in Python attributes, and it prints and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.scale, self.history = 1.0, []

    def forward(self, features):
        self.scale = 0.9 * self.scale + 0.1 * (1 + random.random() * np.random.rand())
        self.history.append(self.scale)
        print("call", len(self.history))
        return features / self.scale


class Backbone(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.checkpointing = features["checkpointing"]
        self.stem = nn.Conv2d(3, WIDTH, 4, stride=4)
        extra = {
            "batch norm": partial(nn.BatchNorm2d, WIDTH),
            "dropout": partial(nn.Dropout, 0.2),
            "Python attributes": Normalizer,
        }.get(features["state"], nn.Identity)
        self.block = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), extra(), nn.Tanh())
        if features["state"] == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.stem)

    def forward(self, images):
        features, kind = self.stem(images), torch.is_grad_enabled() and self.checkpointing
        if not kind:
            return self.block(features)
        if kind == "sequential":
            return checkpoint.checkpoint_sequential(self.block, 2, features, use_reentrant=False)
        options = {"use_reentrant": kind == "reentrant"}
        if kind == "selective":
            saved = [torch.ops.aten.convolution.default]
            options["context_fn"] = partial(checkpoint.create_selective_checkpoint_contexts, saved)
        return checkpoint.checkpoint(self.block, features, **options)


class Head(nn.Conv2d):
    def __init__(self):
        super().__init__(WIDTH, 5 + CLASSES, 1)

    def forward(self, features=None, targets=None, *, module=None):
        if features is not None:
            module = features.top if hasattr(features, "top") else features["top"]
        output = super().forward(module)
        return output if targets is None else detection_losses(output, targets, "in the model")


def _prefetched(loader):
    batches = iter(loader)
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, batches, None)
        while batch := upcoming.result():
            upcoming = pool.submit(next, batches, None)
            yield batch


def _fit_line(model):
    """Train without drawing a random number, so that it can run beside another loop."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2, 2))[torch.tensor([1])].square().sum().backward()
        optimizer.step()
    return model.weight.tolist()


class Loop:
    """One training script. It prints its losses, and notes the objects that it will drop."""

    def __init__(self, features, tracked):
        self.has, self.tracked, self.steps = SimpleNamespace(**features), tracked, 0
        self.model = nn.ModuleDict({"backbone": Backbone(features), "head": Head()})
        self.pack, self.unpack = BATCHES[self.has.batch]
        self.optimizers = self.build_optimizers()
        is_scaled = self.has.precision == "float16 with GradScaler"
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, enabled=is_scaled)
        if self.has.state == "hooks":
            self.model.head.register_forward_pre_hook(lambda *_: print("before the head"))
            self.model.backbone.register_forward_hook(lambda _, __, output: output * 0.5)
            self.model.head.bias.register_hook(lambda gradient: print("gradient of the bias"))
        self.track("model", self.model.backbone, self.model.head, self.model.head.weight)

    def track(self, name, *objects):
        self.tracked += [(name, weakref.ref(each)) for each in objects]

    def build_optimizers(self):
        kind, weights = self.has.optimizers, self.model.parameters()
        if kind == "one for each part":
            built = [torch.optim.SGD(part.parameters(), 0.02) for part in self.model.values()]
        elif kind == "LBFGS":
            built = [torch.optim.LBFGS(weights, 0.05, max_iter=2)]
        elif kind in ("AdamW", "fused"):
            built = [torch.optim.AdamW(weights, 0.01, fused=kind == "fused")]
        else:
            built = [torch.optim.SGD(weights, 0.02, momentum=0.9)]
        self.track("optimizer", *built)
        return built

    def build_loader(self):
        kind, layout, pack = self.has.loader, self.has.targets, self.pack
        loader = DataLoader(
            Squares(is_random=kind != "prefetching thread"),
            batch_size=2,
            shuffle=kind == "shuffled",
            collate_fn=lambda samples: pack(*collate(layout, samples)),
            num_workers=int(kind.endswith("workers")),
            persistent_workers=kind == "persistent workers",
        )
        return list(loader) if kind == "list" else loader

    def run(self):
        loader = self.build_loader()
        for _ in range(2):
            self.model.train()
            for batch in _prefetched(loader) if self.has.loader == "prefetching thread" else loader:
                with MODES[self.has.mode]():
                    self.step(*self.unpack(batch))
                self.steps += 1
            self.validate(loader)
            self.use_temporary_model()
            if self.has.optimizers == "replaced":
                self.optimizers = self.build_optimizers()
            print("alive", live_objects(self.tracked))
        return {name: value.numpy().tobytes() for name, value in self.model.state_dict().items()}

    def losses(self, model, images, targets):
        top, inner = model.backbone(images), targets if self.has.loss == "in the model" else None
        if self.has.container == "keywords":
            output = model.head(module=top, targets=inner)
        else:
            output = model.head(CONTAINERS[self.has.container](top=top), inner)
        if self.steps < 2 and model.training:
            self.track("tensor of an early step", images, top)
        if inner is not None:
            return output
        if self.has.loss == "in a module":
            return Criterion()(output, targets)
        return detection_losses(output, targets, self.has.loss)

    def contexts(self):
        stack = ExitStack()
        if self.has.precision:
            dtype = torch.bfloat16 if self.has.precision == "bfloat16" else torch.float16
            stack.enter_context(torch.autocast("cpu", dtype))
        if self.has.saved_tensors == "on the CPU":
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        elif self.has.saved_tensors:
            pack, unpack = (
                lambda t: print("pack") or [t.detach()],
                lambda p: print("unpack") or p[0],
            )
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        return stack

    def step(self, images, targets):
        if self.has.first_pass and self.steps == 1:
            self.drop_a_forward_pass(images, targets)
        compute = partial(self.compute_gradients, images, targets)
        if self.has.closure:

            def closure():
                self.clear_gradients()
                loss = compute()
                self.adjust_gradients()
                return loss

            for optimizer in self.optimizers:
                is_keyword = self.has.closure == "keyword"
                optimizer.step(closure=closure) if is_keyword else optimizer.step(closure)
            return
        loss = compute()
        if self.has.nan_step == "skip the update" and not loss.isfinite():
            self.clear_gradients()
        elif (self.steps + 1) % self.has.accumulation == 0:
            if ready := [o for o in self.optimizers if _has_gradients(o)]:
                for optimizer in ready:
                    self.scaler.unscale_(optimizer)
                self.adjust_gradients()
                for optimizer in ready:
                    self.scaler.step(optimizer)
                self.scaler.update()
            self.clear_gradients()

    def drop_a_forward_pass(self, images, targets):
        """As a script does that looks for the hard images before it trains."""
        saved = weakref.WeakSet()

        def pack(tensor):
            saved.add(kept := partial(torch.detach, tensor.detach()))
            return kept

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda detach: detach()):
            self.losses(self.model, images, targets)
        print("activations alive", len(saved))

    def compute_gradients(self, images, targets):
        with self.contexts():
            terms = list(self.losses(self.model, images, targets).values())
        if self.has.nan_step and self.steps == 3:
            terms[0] = terms[0] * torch.zeros(()).log() * 0
        loss, weights = sum(terms) / self.has.accumulation, list(self.model.parameters())
        print(f"loss {loss.item()!r}")
        if self.has.nan_step == "skip the backward pass" and not loss.isfinite():
            return loss
        if self.has.backward == "for each term":
            for term in terms:
                self.scaler.scale(term).backward(retain_graph=True)
        elif self.has.backward == "autograd.grad":
            gradients = torch.autograd.grad(self.scaler.scale(loss), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = torch.empty_like(weight).copy_(gradient)
        elif self.has.backward == "with a gradient penalty":
            (gradient,) = torch.autograd.grad(loss, self.model.head.weight, create_graph=True)
            (loss + gradient.square().sum()).backward()
        else:
            self.scaler.scale(loss).backward()
        return loss

    def adjust_gradients(self):
        if self.has.nan_step == "fix the gradients":
            for weight in self.model.parameters():
                weight.grad.nan_to_num_(0, 0, 0)
        if self.has.gradients == "clipped":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def clear_gradients(self):
        self.model.zero_grad(set_to_none=self.has.gradients != "zeroed in place")

    def validate(self, loader):
        if not self.has.validation:
            return
        self.model.train(self.has.validation == "with losses")
        if self.has.state == "batch norm" or self.has.loss != "in the model":
            self.model.backbone.block.eval()
        with torch.inference_mode() if self.has.validation == "inference_mode" else torch.no_grad():
            for images, targets in map(self.unpack, loader):
                print("validation", sum(self.losses(self.model, images, targets).values()).item())

    def use_temporary_model(self):
        kind = self.has.temporary_model
        if kind == "probe":
            temporary = nn.Linear(2, 1)
            print("probe", _fit_line(temporary))
        elif kind:
            temporary = copy.deepcopy(self.model.backbone).eval()
            if kind == "average":
                temporary = torch.optim.swa_utils.AveragedModel(temporary)
            with torch.no_grad() if kind == "average" else nullcontext():
                print(kind, temporary(torch.rand(2, 3, SIDE, SIDE)).sum().item())
        if kind:
            self.track("temporary model", temporary, *temporary.parameters())


def live_objects(tracked):
    gc.collect()
    return [name for name, reference in tracked if reference() is not None]


def _has_gradients(optimizer):
    return all(weight.grad is not None for weight in optimizer.param_groups[0]["params"])


def train(features, tracked):
    """Run the loop and return its weights. `tracked` gets weak references to its objects."""
    loop = Loop(features, tracked)
    if features["threads"] is None:
        return loop.run()
    with ThreadPoolExecutor(1) as pool:
        if features["threads"] == "in a thread":
            return pool.submit(loop.run).result()
        other = pool.submit(_fit_line, nn.Linear(2, 1))
        return loop.run() | {"the other model": other.result()}
