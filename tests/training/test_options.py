import pytest

from detsan import DetsanError
from detsan.training.options import Options, choose_options
from detsan.training.presets import Choices, resolve

FILES = {
    "run.toml": 'model = "yolov3"\nbatch-size = 4\nlearning_rate = 1e-3',
    "run.yaml": "model: yolov3\r\nbatch-size: 4\r\nlearning_rate: 1e-3",
    "run.json": '\ufeff{\n\t"model": "yolov3",\n\t"batch_size": 4, "learning_rate": 0.001}',
}


@pytest.mark.parametrize("name", FILES)
def test_flags_override_a_config_file(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], "utf-8")
    options = choose_options({"batch_size": 8, "model": None}, tmp_path / name)
    assert options == Options(model="yolov3", batch_size=8, learning_rate=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean epochs"),
        ("epochs: many", "cannot be 'many'"),
        ("[", "cannot read"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(DetsanError, match=message):
        choose_options({}, tmp_path / "run.yaml")


@pytest.mark.slow
def test_a_runs_settings_can_be_used_as_a_config_file(run):
    options = choose_options({}, run.folder / "settings.json")
    assert (options.model, options.epochs, options.backbone) == ("mask-rcnn", 7, "resnet10t")


def test_resuming_refuses_options_that_change_the_steps():
    earlier = Options(model="yolov3", epochs=3, time_limit="1h")
    assert Options(epochs=3, time_limit="1d2.5h").resuming(earlier).time_limit_seconds == 95_400
    with pytest.raises(DetsanError, match="--epochs 4: the run started with 3"):
        Options(epochs=4).resuming(earlier)


def test_the_learning_rate_scales_with_the_images_per_step(selection):
    options = Options(model="faster-rcnn", preset="full", accumulate=2)
    assert resolve(Choices.of(options, ranks=4), selection).schedule.learning_rate == 0.02
