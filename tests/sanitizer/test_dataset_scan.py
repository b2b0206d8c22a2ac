"""`detsan.check` on a torch Dataset."""

import random

import kit
import pytest
import torch
import yolo_kit
from PIL import Image
from scripts import indices, is_blamed, only
from torch.utils import data
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2

import detsan


class Mapped(kit.Blocks):
    def __init__(self, change, length=20):
        super().__init__(length)
        self.change = change

    def __getitem__(self, index):
        return self.change(*super().__getitem__(index))


def as_tv(image, target, box_format="xyxy"):
    boxes = box_convert(target["boxes"], "xyxy", box_format)
    boxes = tv_tensors.BoundingBoxes(boxes, format=box_format, canvas_size=image.shape[1:])
    return image, {
        "boxes": boxes,
        "labels": target["labels"],
        "masks": tv_tensors.Mask(target["masks"]),
    }


def relative(target):
    return box_convert(target["boxes"], "xyxy", "cxcywh") / torch.tensor(
        [kit.WIDTH, kit.HEIGHT] * 2
    )


FORMS = {
    "torchvision": lambda image, t: (image, t),
    "tv_tensors that say xywh": lambda image, t: as_tv(image, t, "xywh"),
    "one dict": lambda image, t: {"image": image.permute(1, 2, 0).numpy(), **t},
    "three parts": lambda image, t: (image, t["boxes"], t["labels"]),
    "CocoDetection": lambda image, t: (
        Image.new("RGB", (kit.WIDTH, kit.HEIGHT)),
        [
            {"bbox": box, "category_id": label}
            for box, label in zip(
                box_convert(t["boxes"], "xyxy", "xywh").tolist(), t["labels"].tolist(), strict=True
            )
        ],
    ),
    "YOLO rows": lambda image, t: (
        "a.jpg",
        image,
        torch.cat([t["labels"][:, None], relative(t)], 1),
    ),
    "Ultralytics": lambda image, t: {
        "img": image,
        "cls": t["labels"][:, None],
        "bboxes": relative(t),
    },
    "DETR": lambda image, t: {
        "pixel_values": image * 4 - 2,
        "labels": {"class_labels": t["labels"], "boxes": relative(t)},
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_sample(form):
    valid = detsan.check(Mapped(FORMS[form]), num_classes=3, draws=1)
    assert (valid.findings, valid.summary["images"], valid.summary["objects"]) == ([], 20, 60)
    finding = only(detsan.check(Mapped(FORMS[form]), num_classes=2).findings, "label-out-of-range")
    assert finding.count == 20


@pytest.mark.parametrize(
    ("form", "nothing"),
    [
        ("three parts", ([], [])),
        ("three parts", (torch.tensor([]), torch.tensor([]).long())),
        ("YOLO rows", (torch.zeros(0, 4),)),
        ("YOLO rows", (torch.zeros(0, 5), (kit.HEIGHT, kit.WIDTH))),
    ],
)
def test_a_background_image_is_valid_and_changes_no_box_format(form, nothing):
    background = [(kit.Blocks()[0][0], *nothing)]
    report = detsan.check(data.ConcatDataset([background, Mapped(FORMS[form])]), draws=1)
    assert (report.findings, report.summary["objects"]) == ([], 60)


def test_a_fault_that_only_some_draws_show(tmp_path):
    def augment(*steps):
        return Mapped(lambda *sample: v2.Compose(steps)(*as_tv(*sample)))

    states = torch.get_rng_state(), random.getstate()
    dataset = augment(v2.RandomApply([v2.RandomCrop(40)], p=0.1))
    first = detsan.check(dataset, select=["box-degenerate"], html=tmp_path / "page.html").findings[
        0
    ]
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert "of 3 draws" in first.notes[0]
    assert "data:image/jpeg" in (tmp_path / "page.html").read_text()
    torch.manual_seed(first.evidence["seed"])
    boxes = dataset[first.samples[0].index][1]["boxes"]
    assert (boxes[:, 2:] <= boxes[:, :2]).any()
    assert not detsan.check(augment(v2.RandomCrop((90, 120)), v2.SanitizeBoundingBoxes())).findings


def test_a_model_gives_its_classes_and_its_background():
    def relabel(label):
        return kit.Spoiled(
            lambda image, target: (image, target | {"labels": torch.full((3,), label)})
        )

    model = torch.nn.ModuleDict({"wrapped": kit.faster_rcnn()}).eval()
    assert not detsan.check(relabel(2), model=model).findings
    assert indices(only(detsan.check(relabel(3), model=model).findings, "label-out-of-range")) == [
        5
    ]
    only(detsan.check(relabel(0), model=model).findings, "label-is-background")
    assert not model.wrapped.training
    assert "number of classes" in detsan.check(relabel(3)).summary["not_seen"][0]


def test_a_wrong_format_is_one_finding():
    def as_sizes(image, target):
        return image, {"boxes": box_convert(target["boxes"], "xyxy", "xywh")}

    only(detsan.check(Mapped(as_sizes, 17), box_format="xyxy").findings, "box-format")
    assert not detsan.check(Mapped(as_sizes, 17), box_format="xywh").findings


def test_a_format_that_the_model_or_the_sample_states_is_not_inferred():
    def as_sizes(image, target):
        return image, target | {"boxes": box_convert(target["boxes"], "xyxy", "xywh")}

    def mislabeled(image, target):
        return as_tv(*as_sizes(image, target))

    only(detsan.check(Mapped(as_sizes), model=kit.faster_rcnn(), draws=1).findings, "box-format")
    only(detsan.check(Mapped(mislabeled), draws=1).findings, "box-format")


def test_a_sample_that_raises_hides_no_other_even_in_workers():
    def lose(image, target):
        Image.open("gone.jpg")  # blame

    dataset = data.Subset(kit.Spoiled(lose), [0, 5]) + yolo_kit.GridBlocks(0) + kit.Blocks(20)
    report = detsan.check(dataset, draws=32)
    finding = only(report.findings, "image-missing", "error")
    assert is_blamed(finding)
    assert [str(sample) for sample in finding.samples] == ["Spoiled[5], gone.jpg"]
    assert report.summary["objects"] == 63


def test_a_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(yolo_kit.Spoiled(3, 0.0, index=18))

    report = detsan.check(Stream())
    assert (indices(only(report.findings, "box-degenerate")), report.summary["images"]) == (
        [18],
        24,
    )


def test_factories_are_found_by_module_or_by_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_data.py").write_text(
        "import kit\ndef small(): return kit.faster_rcnn(2)\ndef broken(): 1 / 0\n"
    )
    assert detsan.check("kit:Blocks", model="my_data.py:small").errors
    with pytest.raises(detsan.DetsanError, match=r"ZeroDivisionError.*\(my_data.py:3\)"):
        detsan.check("my_data:broken")


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (kit.loader(kit.Blocks()), {}, "give its .dataset"),
        (kit.Blocks(0), {}, "has no samples"),
        (Mapped(lambda image, _: (image, 3)), {}, r"\(Tensor, int\)"),
        (kit.Blocks(), {"model": torch.nn.Linear(1, 1)}, "--num-classes"),
        ("no_such_module:make", {}, "No module named"),
    ],
)
def test_misuse(dataset, options, message):
    with pytest.raises(detsan.DetsanError, match=message):
        detsan.check(dataset, **options)
