"""Small detectors of each family, and a trial with ideal outputs in this process."""

import copy
import itertools
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import ops

from detsan.detection.boxes import BoxConvention
from detsan.sanitizer.ideal import RECORD, trial
from detsan.sanitizer.ideal.records import TrialRecord
from detsan.sanitizer.ideal.verdict import judge
from detsan.sanitizer.recording.on_disk import load_record
from detsan.sanitizer.runtime.journal import Journal
from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.runtime.shared_folder import SharedFolder
from detsan.sanitizer.session import Session
from detsan.sanitizer.trace.carrying import Reading

HEIGHT, WIDTH, STRIDE, CLASSES = 64, 96, 8, 3
CENTERS = (torch.cartesian_prod(torch.arange(8), torch.arange(12)).flip(1) + 0.5) * STRIDE


class Scenes(Dataset):
    """Three objects apart from each other, with corners in pixels and labels from `first`."""

    def __init__(self, count=24, first=0, classes=CLASSES, **fields):
        self.count, self.first, self.classes, self.fields = count, first, classes, fields

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng([index, self.count])
        near = rng.uniform(0, (6, 34), (3, 2)) + np.outer([0, 32, 64], [1, 0])
        boxes = np.c_[near, near + rng.uniform((10, 14), (24, 29), (3, 2))]
        patches = torch.tensor(rng.random((1, 3, 4, 6)), dtype=torch.float32)
        labels = torch.tensor(rng.permutation(3) % self.classes + self.first)
        target = {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": labels}
        return functional.interpolate(patches, (HEIGHT, WIDTH))[0], target | self.fields


def collate(samples):
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def loader(dataset=None, batch_size=16, **options):
    return DataLoader(dataset or Scenes(), batch_size, collate_fn=collate, **options)


def body():
    return nn.Sequential(nn.Conv2d(3, 24, STRIDE, STRIDE), nn.BatchNorm2d(24), nn.ReLU())


def suppress(boxes, scores, labels, confidence=0.05):
    sure = scores > confidence
    kept = ops.batched_nms(boxes[sure].float(), scores[sure].float(), labels[sure], 0.5)
    return kept.numel()


class Grid(nn.Module):
    """One cell per object gives its offset, its log size, its objectness and its class."""

    def __init__(self, classes=CLASSES):
        super().__init__()
        self.body, self.head = body(), nn.Conv2d(24, 5 + classes, 1)

    def forward(self, images):
        return self.head(self.body(images)).flatten(2).transpose(1, 2).float()

    def encode_sizes(self, sizes):
        return (sizes / 16).log()

    def decode_sizes(self, raw):
        return raw.exp() * 16

    def is_assigned(self, sizes):
        return torch.ones(len(sizes), dtype=torch.bool)

    def class_loss(self, logits, labels):
        return functional.cross_entropy(logits, labels, reduction="sum")

    def loss(self, raw, targets):
        boxes, labels = (torch.cat([each[key] for each in targets]) for key in ("boxes", "labels"))
        images = torch.tensor([n for n, each in enumerate(targets) for _ in each["labels"]]).long()
        boxes = ops.box_convert(boxes, "xyxy", "cxcywh")
        rows = self.is_assigned(boxes[:, 2:])
        images, (centers, sizes) = images[rows], boxes[rows].split(2, 1)
        cells = (centers[:, 1] // STRIDE * 12 + centers[:, 0] // STRIDE).long()
        present, chosen = torch.zeros_like(raw[..., 4]), raw[images, cells]
        present[images, cells] = 1
        offsets = (centers - CENTERS.to(raw)[cells]) / STRIDE
        total = (chosen[:, :4] - torch.cat([offsets, self.encode_sizes(sizes)], 1)).abs().sum()
        total = total + self.class_loss(chosen[:, 5:], labels[rows])
        return total + functional.binary_cross_entropy_with_logits(raw[..., 4], present)

    def centers(self, raw):
        return CENTERS.to(raw) + raw[..., :2] * STRIDE

    def boxes(self, raw):
        joined = torch.cat([self.centers(raw), self.decode_sizes(raw[..., 2:4])], -1)
        return ops.box_convert(joined, "cxcywh", "xyxy")

    def scores(self, raw):
        return (raw[..., 4:5].sigmoid() * raw[..., 5:].softmax(-1)).max(-1)

    def finish(self, raw, targets):
        """Detections that only torchvision's NMS shows."""
        return sum(map(suppress, self.boxes(raw), *self.scores(raw)))


class Queries(nn.Module):
    """A DETR with a head that its two layers share, and with `extra` queries in training."""

    def __init__(self, extra=0, are_extra_first=True):
        super().__init__()
        self.body, self.layers = body(), nn.Linear(24, 48)
        self.classes, self.offsets = nn.Linear(24, CLASSES + 1), nn.Linear(24, 4)
        self.extra, self.are_extra_first = extra, are_extra_first

    def forward(self, images):
        queries = self.body(images).flatten(2).transpose(1, 2)[:, :6]
        reference = torch.linspace(-1, 1, 24).reshape(6, 4)
        if self.training and self.extra:
            order = slice(None, None, -1 if self.are_extra_first else 1)
            queries = torch.cat([queries, queries[:, : self.extra]][order], 1)
            reference = torch.cat([reference, reference[: self.extra].flip(0)][order])
        hidden = torch.stack(self.layers(queries).chunk(2, -1))
        offsets = self.offsets(hidden)
        offsets += reference  # in place, on a view
        return {"pred_logits": self.classes(hidden), "pred_boxes": offsets.sigmoid()}

    def loss(self, outputs, targets):
        total, rows = 0, slice(-6, None) if self.are_extra_first else slice(6)
        for layer, (n, target) in itertools.product(range(2), enumerate(targets)):
            logits, boxes = (each[layer, n, rows] for each in outputs.values())
            wanted = ops.box_convert(target["boxes"], "xyxy", "cxcywh")
            wanted = wanted / torch.tensor([WIDTH, HEIGHT] * 2)
            costs = torch.cdist(wanted, boxes.detach(), p=1).tolist()
            orders = itertools.permutations(range(6), 3)
            best = list(min(orders, key=lambda order: sum(map(list.__getitem__, costs, order))))
            labels = torch.full((6,), CLASSES)
            labels[best] = target["labels"]
            total += functional.cross_entropy(logits, labels) + (boxes[best] - wanted).abs().sum()
        return total

    def chances(self, logits):
        return logits.softmax(-1)[..., :-1]

    def finish(self, outputs, targets):
        """Detections as dicts, scaled to the size that each target states."""
        scores, labels = self.chances(outputs["pred_logits"][-1]).max(-1)
        boxes = ops.box_convert(outputs["pred_boxes"][-1], "cxcywh", "xyxy")
        sizes = (each.get("orig_size", torch.tensor([HEIGHT, WIDTH])) for each in targets)
        return [
            {"boxes": corners * size.flip(0).repeat(2), "scores": score, "labels": label}
            for corners, size, score, label in zip(boxes, sizes, scores, labels, strict=True)
        ]


def step(model, images, targets):
    model.loss(model(images), targets).backward()


def validate(model, batches):
    for images, targets in batches:
        model.finish(model(images), targets)


def fit(model, train=None, val=None, step=step, validate=validate, epochs=2, validated=None):
    train, val = train or loader(shuffle=True), val or loader(Scenes(12))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(epochs):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            step(model, *batch)
            optimizer.step()
        with torch.no_grad():
            validate((validated or model).eval(), val)


class Ended(BaseException):
    pass


@cache
def _audit_hooks():
    def audit(event, arguments):
        for hook in hooks:
            hook(event, arguments)

    hooks = []
    sys.addaudithook(audit)
    return hooks


@contextmanager
def _temporary_audit_hooks():
    """Python cannot remove an audit hook, and each trial's would slow all the later tests."""
    with mock.patch.object(trial, "sys", mock.Mock(addaudithook=_audit_hooks().append)):
        try:
            yield
        finally:
            _audit_hooks().clear()


def try_ideal_outputs(script, is_traced=True):
    """Run the script as a trial, and judge it. With `is_traced`, the boxes' format is proven."""
    folder = SharedFolder.create()
    settings = Settings(on_error="report", bundles=False, check_annotations=False, is_trial=True)
    session = Session(settings, Journal(folder))
    try:
        with (
            _temporary_audit_hooks(),
            mock.patch.object(trial, "wait_for_launcher", side_effect=Ended),
        ):
            session.start()
            try:
                script()
            except Exception as error:
                session.failed(error)
            session.finish()
    except Ended:
        pass
    finally:
        sys.setprofile(None)  # a trial may end while it listens, since its process ends with it
        session.close()
    assert not [finding.evidence for finding in session.report.findings]
    readings = dict.fromkeys(["served", "given"] * is_traced, Reading(BoxConvention()))
    try:
        return judge(load_record(folder.live / RECORD, TrialRecord), readings, folder.live)
    finally:
        folder.clean_up()


def changed(model, **methods):
    """Return the model with some of its methods replaced. They get `self`."""
    model = copy.copy(model)
    model.__class__ = type(type(model).__name__, (type(model),), methods)
    return model
