"""Evaluation images that are prepared differently from the training images."""

import copy
import queue

import kit
import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from scripts import is_blamed, only, watch
from torch import nn
from torch.utils.data import Subset

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
RULE = "preprocessing-mismatch"


class Prepared(kit.Blocks):
    """Each step maps an image to an image, or an image and its boxes to both."""

    def __init__(self, *steps):
        super().__init__(24)
        self.steps = steps

    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        boxes = target["boxes"]
        for step in self.steps:
            image, boxes = step(image, boxes)
        return image, {"boxes": boxes, "labels": target["labels"][: len(boxes)]}


def pixels(change):
    return lambda image, boxes: (change(image), boxes)


def resize(height, width):
    def step(image, boxes):
        factors = torch.tensor([width / image.shape[2], height / image.shape[1]] * 2)
        return F.interpolate(image[None], (height, width))[0], boxes * factors

    return step


def letterbox(image, boxes):
    return F.pad(image, (0, 0, 16, 16), value=0.45), boxes + torch.tensor([0, 16, 0, 16])


def crop(image, boxes):
    left = int(torch.randint(0, 64, ()))
    boxes = (boxes - torch.tensor([left, 0, left, 0])).clamp(0, 64)
    return image[:, :64, left : left + 64], boxes[(boxes[:, 2:] > boxes[:, :2] + 2).all(1)]


bgr, to_bytes = pixels(lambda x: x.flip(0)), pixels(lambda x: x * 255)
standardize = pixels(lambda x: (x - MEAN) / STD)
jitter = pixels(lambda x: x * (0.6 + 0.7 * torch.rand(())) + 0.05 * torch.randn_like(x))
gray = pixels(lambda x: x.mean(0).expand_as(x))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 1, 1))


def train(model, *steps, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for images, _ in kit.loader(Subset(Prepared(*steps), range(16)), 4):
        optimizer.zero_grad()
        model.train()(torch.stack(images).to(device)).mean().backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def validate(model, *steps, device="cpu"):
    for images, _ in kit.loader(Subset(Prepared(*steps), range(16, 24)), 4):
        model(torch.stack(images).to(device))  # blame


@torch.no_grad()
def predict(model, *steps, count=8):
    for index in range(16, 16 + count):
        model(Prepared(*steps)[index][0][None])  # blame


FAULTS = {
    "bgr": ([jitter], [bgr], "reverse order"),
    "bgr-then-normalize": ([standardize], [bgr, standardize], "reverse order"),
    "bytes": ([jitter], [to_bytes], "training images were divided by 255,"),
    "divided-twice": ([], [pixels(lambda x: x / 255)], "evaluation images were divided by 255 tw"),
    "not-normalized": ([jitter, standardize], [], "training images were standardized ("),
    "normalized-twice": ([standardize], [standardize] * 2, "standardized twice"),
    "bytes-normalized": ([standardize], [to_bytes, standardize], "still in 0..255"),
    "own-statistics": ([pixels(lambda x: (x - 0.22) / 0.2)], [], "were standardized ("),
    "squashed": ([resize(64, 64)], [], "training images are squashed"),
    "letterboxed": ([resize(128, 128)], [letterbox], "evaluation images are letterboxed"),
    "squashed-later": ([letterbox], [resize(128, 128)], "evaluation images are squashed"),
    "smaller": ([], [resize(48, 64)], "0.5 times the scale"),
}
VALID = {
    "bgr": ([bgr, jitter, standardize], [bgr, standardize]),
    "any-order": ([pixels(lambda x: x[torch.randperm(3)])], [bgr]),
    "gray": ([standardize], [gray, standardize]),
    "dark": ([jitter], [pixels(lambda x: x / 5)]),
    "fog": ([jitter], [pixels(lambda x: x / 4.4 + 0.45)]),
    "crops": ([crop], []),
    "crops-and-letterbox": ([crop, resize(128, 128)], [letterbox]),
    "padded": ([], [letterbox]),
    "a-little-larger": ([], [resize(144, 192)]),
}


@pytest.mark.parametrize("evaluate", [validate, predict])
@pytest.mark.parametrize("name", FAULTS)
def test_the_transform_is_named(name, evaluate):
    training, evaluation, text = FAULTS[name]
    finding = only(watch(lambda: evaluate(train(network(), *training), *evaluation)), RULE)
    assert text in finding.message
    assert (finding.severity, finding.phase, is_blamed(finding)) == ("warning", "validation", True)
    assert [note.partition(":")[0] for note in finding.notes[:2]] == ["Training", "Evaluation"]


@pytest.mark.parametrize("evaluate", [validate, predict])
@pytest.mark.parametrize("name", VALID)
def test_deliberate_differences(name, evaluate):
    training, evaluation = VALID[name]
    assert watch(lambda: evaluate(train(network(), *training), *evaluation)) == []


def test_the_figures_of_one_predicted_image():
    finding = only(watch(lambda: predict(train(network()), to_bytes, count=1)), RULE)
    assert finding.help == "Divide the evaluation images by 255, as in training."
    assert "to 0.95, mean 0.196" in finding.notes[0]
    assert "to 242, mean 5" in finding.notes[1]


def test_made_up_inputs():
    def run():
        model = train(network())
        next(iter(kit.loader(kit.Blocks())))
        with torch.no_grad():
            for make in (torch.zeros, torch.ones, torch.rand, torch.randn):
                model(make(8, 3, 256, 256) * 255)

    assert watch(run) == []


def test_a_warm_up_on_old_memory_is_only_a_note_and_hides_no_later_fault():
    @torch.no_grad()
    def warm_up(model):
        old = Prepared(to_bytes)[0][0][None]
        model(torch.empty(old.shape).copy_(old))  # as if it had got that image's memory
        return model

    assert "torch.empty" in only(watch(lambda: warm_up(train(network()))), RULE, "note").notes[-1]
    later = only(watch(lambda: validate(warm_up(train(network())), bgr)), RULE, "warning")
    assert "reverse order" in later.message


@pytest.mark.parametrize(("calls", "severity"), [(1, "note"), (4, "warning")])
def test_another_function_called_empty_hides_nothing(calls, severity):
    @torch.no_grad()
    def serve(model):
        requests = queue.Queue()
        for index in range(16, 16 + calls):
            requests.put(Prepared(to_bytes)[index][0][None])
        while not requests.empty():
            model(requests.get())

    only(watch(lambda: serve(train(network()))), RULE, severity)


class Deployed(nn.Module):
    def __init__(self, model, prepare):
        super().__init__()
        self.model, self.prepare = model, prepare

    def forward(self, images):
        return self.model(self.prepare(images))


def test_wrappers_and_copies():
    def run(prepare):
        validate(Deployed(copy.deepcopy(train(network())), prepare), to_bytes)

    assert watch(lambda: run(lambda x: x / 255)) == []
    only(watch(lambda: run(lambda x: x)), RULE)
    only(
        watch(lambda: validate(train(Deployed(network(), lambda x: x / 255), to_bytes).model, bgr)),
        RULE,
    )


def test_other_models_have_their_own_preprocessing():
    def sweep():
        validate(train(network()))
        validate(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 1, 1)).eval(), standardize)
        second = network()
        torch.optim.SGD(second.parameters(), 0)
        validate(second.eval(), standardize)
        validate(train(second, standardize), standardize)

    assert watch(sweep) == []


def test_a_model_that_resizes_its_input():
    class Resizing(nn.Sequential):
        def forward(self, images):
            return super().forward(F.interpolate(images, 64))

    assert watch(lambda: validate(train(Resizing(*network()), resize(64, 64)))) == []


def test_progressive_resizing():
    def run():
        model = train(network(), resize(48, 64))
        validate(model)
        validate(train(model))

    assert watch(run) == []


@pytest.mark.parametrize(("size", "rules"), [((48, 64), []), ((64, 64), [RULE])])
def test_torchvision_undoes_a_scale_but_no_squashing(size, rules):
    def run():
        model = kit.faster_rcnn()
        kit.fit(model, kit.loader(Subset(Prepared(resize(*size)), range(16)), 4))
        with torch.no_grad():
            for images, _ in kit.loader(Subset(Prepared(), range(16, 24)), 4):
                model.eval()(images)

    assert [finding.rule for finding in watch(run)] == rules


@pytest.mark.usefixtures("_both_modes")
def test_a_yolo_table():
    class Rows(Prepared):
        def __getitem__(self, index):
            image, target = super().__getitem__(index)
            near, far = (target["boxes"].view(3, 2, 2) / torch.tensor(image.shape[:0:-1])).unbind(1)
            return image, torch.cat([torch.zeros(3, 1), (near + far) / 2, far - near], 1)

    def run():
        model = yolo_kit.Detector(lambda output, rows: output.mean() * 0)
        yolo_kit.fit(model, yolo_kit.loader(Rows(resize(128, 128))))
        with torch.no_grad():
            for images, _ in yolo_kit.loader(Rows(letterbox)):
                model.net.eval()(images)

    assert "boxes of 25x30" in only(watch(run), RULE).notes[1]


def test_records_as_in_detectron2():
    class Records(Deployed):
        def forward(self, images):
            return self.model([{"image": image} for image in images])

    class Model(nn.Sequential):
        def forward(self, records):
            return super().forward(torch.stack([record["image"] for record in records]))

    only(watch(lambda: validate(train(Records(Model(*network()), None)), bgr)), RULE)


@pytest.mark.gpu
def test_on_a_device():
    def run(*steps):
        validate(train(network().cuda(), device="cuda"), *steps, device="cuda")

    assert watch(run) == []
    only(watch(lambda: run(bgr)), RULE)
