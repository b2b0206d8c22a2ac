"""Detectors other than torchvision's. The stand-ins take their targets as the libraries do."""

import math
from collections import UserDict
from operator import itemgetter
from types import SimpleNamespace

import pytest
import torch
import yolo_kit
from scripts import indices, only, watch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchvision.ops import box_convert

import detsan

pytestmark = pytest.mark.usefixtures("_both_modes")
CLASS, WIDTH = 0, 3


class Flat(nn.Module):
    __module__ = "ultralytics.nn.tasks"

    def __init__(self):
        super().__init__()
        self.net, self.nc = yolo_kit.network(), yolo_kit.NUM_CLASSES

    def forward(self, batch):
        return self.loss(batch)

    def loss(self, batch):
        return self.net(batch["img"].float() / 255).square().mean()

    @staticmethod
    def collate(samples):
        images, rows = yolo_kit.collate(samples)
        columns = {"batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": rows[:, 2:]}
        return {"batch": {"img": (255 * images).byte(), **columns}}

    def learn(self, batch):
        return self(batch["batch"])


class Listed(nn.Module):
    __module__ = "transformers.models.detr.modeling_detr"

    def __init__(self):
        super().__init__()
        self.net, self.config = yolo_kit.network(), SimpleNamespace(num_labels=yolo_kit.NUM_CLASSES)

    def forward(self, pixel_values, labels):
        return self.net(pixel_values).square().mean()

    @staticmethod
    def collate(samples):
        images, tables = zip(*samples, strict=True)
        labels = [UserDict(class_labels=t[:, 0].long(), boxes=t[:, 1:]) for t in tables]
        return {"pixel_values": 4 * torch.stack(images) - 2, "labels": labels}

    def learn(self, batch):
        return self(**batch)


class Instances:
    def __init__(self, **fields):
        self._fields = fields

    def __getattr__(self, name):
        if name == "_fields" or name not in self._fields:
            raise AttributeError(name)
        return self._fields[name]


class Records(nn.Module):
    __module__ = "detectron2.modeling.meta_arch.rcnn"

    def __init__(self):
        super().__init__()
        self.net, self.num_classes = yolo_kit.network(), yolo_kit.NUM_CLASSES
        self.pixel_mean = torch.zeros(3)

    def forward(self, records):
        return self.net(torch.stack([record["image"] for record in records])).square().mean()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        for number, (image, rows) in enumerate(self.samples):
            boxes = SimpleNamespace(tensor=64 * box_convert(rows[:, 1:], "cxcywh", "xyxy"))
            instances = Instances(gt_boxes=boxes, gt_classes=rows[:, 0].long())
            yield {"file_name": f"{number}.jpg", "image": 255 * image, "instances": instances}


def fit(model, dataset, **options):
    def train():
        for batch in DataLoader(dataset, 4, shuffle=True, collate_fn=model.collate):
            model.learn(batch).backward()

    return watch(train, **options)


@pytest.mark.parametrize("kind", [Flat, Listed])
@pytest.mark.parametrize(
    ("column", "value", "rule", "severity"),
    [
        (CLASS, yolo_kit.NUM_CLASSES, "label-out-of-range", "error"),
        (CLASS, -1, "label-out-of-range", "error"),
        (WIDTH, math.nan, "box-not-finite", "error"),
        (WIDTH, -0.1, "box-degenerate", "warning"),
    ],
)
def test_a_fault_that_the_model_would_swallow(kind, column, value, rule, severity):
    assert indices(only(fit(kind(), yolo_kit.Spoiled(column, value)), rule, severity)) == [10]


@pytest.mark.parametrize("kind", [Flat, Listed])
def test_the_last_class_is_sound_and_the_model_is_no_blind_spot(kind):
    with detsan.sanitize() as report:
        fit(kind(), yolo_kit.Spoiled(CLASS, yolo_kit.NUM_CLASSES - 1))
    assert (report.findings, report.summary["not_seen"]) == ([], [])


@pytest.mark.parametrize("served", [1, 4], ids=["grouped by the script", "batched"])
@pytest.mark.parametrize(
    ("column", "value", "rule"),
    [(CLASS, 2, "label-out-of-range"), (WIDTH, math.nan, "box-not-finite"), (CLASS, -1, None)],
)
def test_a_stream_of_records_is_named_by_its_files(served, column, value, rule):
    def train():
        model, group = Records(), []
        collate = list if served > 1 else itemgetter(0)
        for got in DataLoader(Stream(yolo_kit.Spoiled(column, value)), served, collate_fn=collate):
            if len(group := group + (got if served > 1 else [got])) == 4:
                model(group).backward()
                group = []

    found = [(finding.rule, finding.samples[0].file, finding.step) for finding in watch(train)]
    assert found == ([(rule, "10.jpg", 2)] if rule else [])


def test_the_bundle_replays():
    (finding,) = fit(Flat(), yolo_kit.Spoiled(CLASS, 7), bundles=True)
    replayed = detsan.replay(finding.saved)
    assert replayed.reproduced
    assert replayed.picture


def test_labels_that_count_the_phrases_of_a_text_have_no_limit():
    class Grounded(Listed):
        __module__ = Listed.__module__

        def forward(self, pixel_values, input_ids=None, labels=None):
            return super().forward(pixel_values, labels)

    assert fit(Grounded(), yolo_kit.Spoiled(CLASS, 7)) == []
    only(fit(Grounded(), yolo_kit.Spoiled(WIDTH, math.nan)), "box-not-finite", "error")


def test_the_users_own_loss_or_hook_may_take_other_targets():
    with_loss = type("Own", (Flat,), {"init_criterion": id})()
    with_criterion, with_hook = Flat(), Flat()
    with_criterion.criterion = Mosaic(0)
    with_hook.register_forward_pre_hook(lambda *_: None)
    for model in (with_loss, with_criterion, with_hook):
        assert fit(model, yolo_kit.Spoiled(CLASS, -1)) == []


def test_a_subclass_with_its_own_forward_is_checked_but_never_stopped():
    class Shifted(Listed):
        def forward(self, pixel_values, labels):
            return super().forward(pixel_values, labels)

    findings = fit(Shifted(), yolo_kit.Spoiled(CLASS, yolo_kit.NUM_CLASSES))
    assert indices(only(findings, "label-out-of-range", "warning")) == [10]
    assert fit(Shifted(), yolo_kit.Spoiled(CLASS, -1)) == []


def test_the_last_batch_of_a_loader_that_fetches_ahead_keeps_its_epoch():
    model = Listed()

    def train():
        batches = iter(DataLoader(yolo_kit.Spoiled(CLASS, 7, 23), 4, collate_fn=model.collate))
        batch = next(batches)
        while batch:
            upcoming = next(batches, None)
            model.learn(batch).backward()
            batch = upcoming

    finding = only(watch(train), "label-out-of-range")
    assert (indices(finding), finding.epoch, finding.step) == ([23], 0, 5)


def wide_objects(output, rows):
    return yolo_kit.at_objects(output, rows[rows[:, 4] > 0.01]).square().mean()


def test_an_unknown_model_that_drops_a_nan_box():
    batches = yolo_kit.loader(yolo_kit.Spoiled(WIDTH, math.nan))
    findings = watch(lambda: yolo_kit.fit(yolo_kit.Detector(wide_objects), batches))
    assert indices(only(findings, "box-not-finite", "warning")) == [10]


def test_a_script_that_drops_the_box_itself_gets_only_a_note():
    def cleaned():
        for images, rows in yolo_kit.loader(yolo_kit.Spoiled(WIDTH, math.nan)):
            yield images, rows[rows.isfinite().all(1)]

    findings = watch(lambda: yolo_kit.fit(yolo_kit.Detector(wide_objects), cleaned()))
    assert indices(only(findings, "box-not-finite", "note")) == [10]


@pytest.mark.parametrize(
    ("name", "hole", "is_found"),
    [("boxes", (2,), False), ("boxes", (0,), True), ("boxes", (2, 1), True), ("pose", (0,), False)],
    ids=["padding", "a whole box", "half a box", "no boxes"],
)
def test_nan_in_a_padded_table(name, hole, is_found):
    tables = torch.rand(8, 3, 4)
    tables[(5, *hole)] = math.nan
    samples = [(torch.rand(3, 64, 64), {name: table}) for table in tables]
    model = yolo_kit.Detector(lambda output, _: output.square().mean())
    findings = watch(lambda: yolo_kit.fit(model, DataLoader(samples, 4)))
    assert [indices(finding) for finding in findings] == [[5]] * is_found


class Mosaic:
    def __init__(self, p):
        self.p = p


@pytest.mark.parametrize(
    ("attributes", "mixes"),
    [
        ({"transforms": SimpleNamespace(transforms=[abs, Mosaic(0.5)])}, True),
        ({"transforms": SimpleNamespace(transforms=[abs, Mosaic(0.0)])}, False),
        ({"mosaic": True}, True),
        ({"mosaic": False, "mosaic_border": [-320, -320]}, False),
    ],
)
def test_the_sample_of_a_mosaic_is_named_with_a_doubt(attributes, mixes):
    dataset = yolo_kit.Spoiled(CLASS, 7)
    vars(dataset).update(attributes)
    finding = only(fit(Flat(), dataset), "label-out-of-range")
    assert (indices(finding), any("mixes" in note for note in finding.notes)) == ([10], mixes)


@torch.no_grad()
def test_a_nan_box_that_only_a_metric_would_get():
    model, batches = yolo_kit.network(), yolo_kit.loader(yolo_kit.Spoiled(WIDTH, math.nan))
    finding = only(
        watch(lambda: [model(images) + model(images) for images, _ in batches]),
        "box-not-finite",
        "note",
    )
    assert (indices(finding), finding.phase, finding.count) == ([10], "validation", 1)


@pytest.mark.parametrize(
    "table",
    [
        [0, 1, math.nan, 0, 1, 1],
        [[3.5, math.nan, 9, 2]],
        {"boxes": [[1, 2, 3, 4, 0], [math.nan] * 4 + [-1]]},
    ],
    ids=["missing labels", "landmarks", "padding with a class"],
)
def test_nan_that_is_meant(table):
    target = {"boxes": torch.tensor(table["boxes"])} if "boxes" in table else torch.tensor(table)
    model = yolo_kit.Detector(lambda output, _: output.square().mean())
    batches = DataLoader([(torch.rand(3, 64, 64), target)] * 4, 4)
    assert watch(lambda: yolo_kit.fit(model, batches)) == []


def test_paths_in_the_batch_give_the_image_and_follow_a_collate_that_sorts():
    class Paths(yolo_kit.Spoiled):
        def __getitem__(self, index):
            image, rows = super().__getitem__(index)
            rows[:, 1:3] += 0.01 * torch.rand(1)  # so that loading it again shows nothing
            return image + torch.rand(1), rows, f"masks/{index}.png", f"photos/{index}.jpg"

    def collate(samples):
        images, rows, masks, photos = zip(*samples[::-1], strict=True)
        return Listed.collate(zip(images, rows, strict=True)), {"a": masks, "b": photos}

    def train():
        for batch, _ in DataLoader(Paths(CLASS, 7), 4, collate_fn=collate):
            Listed()(**batch).backward()

    (sample,) = only(watch(train), "label-out-of-range").samples
    assert (sample.index, sample.file) == (10, "photos/10.jpg")
