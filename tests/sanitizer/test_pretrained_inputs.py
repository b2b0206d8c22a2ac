"""A pretrained model whose images are all scaled wrongly, in training and in evaluation alike."""

import kit
import pytest
import torch
import torch.nn.functional as F
from scripts import is_blamed, only, watch
from torch import nn
from torchvision import tv_tensors

pytestmark = pytest.mark.usefixtures("_both_modes")
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def standardize(images):
    return (images - MEAN) / STD


def network(is_loaded=True):
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 1, 1))
    if is_loaded:
        model.load_state_dict({key: value + 0.01 for key, value in model.state_dict().items()})
    return model


def batches(prepare):
    for images, _ in kit.loader(kit.Blocks(12), 2):
        images = torch.stack(images)
        images[..., :4, :4] = 0
        yield prepare(images)


def train(model, prepare):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for images in batches(prepare):
        optimizer.zero_grad()
        model(images).mean().backward()  # blame
        optimizer.step()


@torch.no_grad()
def predict(model, prepare):
    for images in batches(prepare):
        model.eval()(images)  # blame


FAULTS = {
    "twice": (lambda x: standardize(x / 255), "divided by 255 twice"),
    "twice, padded": (lambda x: F.pad(standardize(x / 255), (0, 40)), "divided by 255 twice"),
    "twice, to -1..1": (lambda x: x / 255 * 2 - 1, "divided by 255 twice"),
    "bytes": (lambda x: standardize(x * 255), "still in 0..255"),
    "torchvision's Image": (lambda x: tv_tensors.Image(standardize(x * 255)), "still in 0..255"),
}
SOUND = {
    "standardized": standardize,
    "0..1": lambda x: x,
    "0..255": lambda x: x * 255,
    "centered bytes": lambda x: (x - MEAN) * 255,
    "10 bits": lambda x: x * 1023,
    "Hounsfield units": lambda x: x * 2000 - 1000,
    "dark": lambda x: standardize(x / 30),
    "black": lambda x: standardize(x * 0),
    "zeros": torch.zeros_like,
    "one black image in each batch": lambda x: standardize(torch.stack([x[0] / 255, x[1]])),
}


@pytest.mark.parametrize("use", [train, predict])
@pytest.mark.parametrize("name", FAULTS)
def test_the_mistake_is_named(name, use):
    prepare, message = FAULTS[name]
    finding = only(watch(lambda: use(network(), prepare)), "image-range", "warning")
    assert message in finding.message
    assert (is_blamed(finding), finding.count) == (True, 1)


@pytest.mark.parametrize("name", SOUND)
def test_other_ranges_may_be_meant(name):
    assert watch(lambda: train(network(), SOUND[name])) == []


def test_a_model_that_starts_from_scratch_may_learn_any_range():
    assert watch(lambda: train(network(is_loaded=False), FAULTS["bytes"][0])) == []


def test_a_mistake_in_evaluation_alone_is_reported_once():
    def script():
        model = network()
        train(model, standardize)
        predict(model, FAULTS["twice"][0])

    only(watch(script), "preprocessing-mismatch")
