from pathlib import Path

import pytest

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training
from detsan.training.data.selection import select
from detsan.training.options import Options
from detsan.training.presets import Choices, resolve
from detsan.training.settings import scaled
from detsan.training.splits import new_split

DATA = Path(__file__).parents[3] / "shared" / "data"


def test_the_full_preset_is_the_published_recipe(selection):
    settings = resolve(Choices.of(Options("mask-rcnn", "full", batch_size=16)), selection)
    schedule = settings.schedule
    assert (schedule.optimizer, schedule.learning_rate, schedule.epochs) == ("sgd", 0.02, 26)
    size = settings.image_size
    assert scaled((480, 640), size.scale(480, 640)) == (800, 1067)
    assert scaled((300, 900), size.scale(300, 900)) == (444, 1333)
    shares = [schedule.learning_rate_factor(step, 2600) for step in (1599, 1600, 2199, 2200)]
    assert shares == pytest.approx([1, 0.1, 0.1, 0.01])


def test_the_small_schedule_warms_up_and_then_decays_to_zero(settings):
    shares = [settings.schedule.learning_rate_factor(step, 500) for step in range(500)]
    assert 0 < shares[0] < 0.1
    assert max(shares) > 0.95
    assert 0 < shares[-1] < 1e-3


@pytest.mark.skipif(not DATA.is_dir(), reason="the real datasets are not beside the checkout")
def test_blood_cells_are_shrunk_and_lose_only_their_two_zero_area_boxes():
    dataset = read_dataset(DATA / "blood_cells")
    subset = filter_for_training(dataset, masks=False)
    selection = select(dataset, subset, new_split(dataset, subset), masks=False)
    settings = resolve(Choices.of(Options("faster-rcnn")), selection)
    assert (~selection.subset.usable_objects).sum() == 2
    assert settings.image_size.longer <= 320
    assert settings.detector.strides == (4, 8)
