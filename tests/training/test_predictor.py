"""`Predictor` on tensors and devices, and its results as pictures and in a notebook."""

import pickle
from itertools import product

import numpy as np
import pytest
import torch
from browser import opened, visible
from PIL import Image
from torchvision import tv_tensors
from torchvision.io import read_image
from torchvision.transforms.v2 import functional as F

import detsan
from detsan.pages.raster import color_of
from detsan.training.models import Detections
from detsan.training.prediction.result import Prediction, Predictions, compressed
from detsan.training.prediction.tensors import tensor_values

BYTES = torch.arange(3 * 16 * 20).reshape(3, 16, 20).remainder(256).byte()
FLOATS = BYTES / 255
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@pytest.fixture(scope="module")
def predictor(run):
    return detsan.Predictor(run.folder, min_score=0.1)


def assert_same(found, expected):
    assert len(expected)
    for name in ("boxes", "scores", "labels", "masks"):
        assert np.array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.slow
def test_a_tensor_gives_the_detections_of_its_file(predictor, blocks, capsys):
    files = [blocks / "val" / f"val{n}.png" for n in (1, 3)]
    expected, batch = predictor(files), torch.stack([read_image(str(file)) for file in files])
    floats = tv_tensors.Image(batch[0] / 255, requires_grad=True)
    for form in (batch[0], floats, floats.half(), batch[0].permute(1, 2, 0)):
        assert_same(predictor(form), expected[0])
    for form in (batch, batch / 255, batch.permute(0, 2, 3, 1).numpy()):
        for found, own in zip(predictor(form), expected, strict=True):
            assert found.boxes == pytest.approx(own.boxes, abs=1e-3)
    with torch.autocast("cpu"):
        assert_same(predictor(floats), expected[0])
    assert predictor(batch[:0]) == []
    assert not capsys.readouterr().err
    predictor(batch[0, :2])
    assert "read as red and green" in capsys.readouterr().err
    with pytest.raises(detsan.DetsanError, match="not inside a list"):
        predictor([batch])


@pytest.mark.parametrize(
    ("dtype", "deep_images"),
    [
        (torch.bfloat16, False),
        *product((torch.half, torch.float, torch.double), (False, None, True)),
    ],
)
def test_floats_of_any_precision_give_their_bytes_back(dtype, deep_images):
    for image in (FLOATS.to(dtype), BYTES.to(dtype) / 255):
        assert np.array_equal(tensor_values(image, deep_images), BYTES.permute(1, 2, 0))


@pytest.mark.parametrize("image", [BYTES.float(), BYTES.long(), FLOATS.permute(1, 2, 0)])
def test_a_photo_in_another_range_or_layout_is_read_rightly(image):
    assert np.array_equal(tensor_values(image, False), BYTES.permute(1, 2, 0))


def test_a_resized_photo_is_rounded_to_bytes():
    resized = F.resize(FLOATS, [23, 31]) * 1.001
    assert np.array_equal(tensor_values(resized, False), (resized * 255).round().permute(1, 2, 0))


def test_a_model_of_deep_images_gets_their_values_in_full():
    deep = BYTES.int() * 7 + 300
    for image in (deep, deep / 65535, (deep / 65535).half()):
        assert np.array_equal(tensor_values(image, True), image.permute(1, 2, 0).double())


@pytest.mark.parametrize(
    ("image", "deep_images", "message"),
    [
        (F.normalize(FLOATS, *IMAGENET), False, "from -2.12 to 2.64.* leave out Normalize"),
        (F.normalize(FLOATS / 2 + 0.5, *IMAGENET), False, "Normalize"),  # a bright image
        (F.normalize(FLOATS * 0.52 + 0.48, [0.5], [0.5]), False, "Normalize"),
        (BYTES - 110.0, False, "Normalize"),
        (FLOATS * 0.9, None, "Pass a photo as uint8"),
        (FLOATS.bfloat16(), True, "keeps only 8 bits"),
        (FLOATS.log(), False, "NaN or infinity"),
        (torch.zeros(20, 16, 5), False, "which axis"),
        (torch.zeros(3, 0, 5), False, r"shape \(3, 0, 5\)"),
        (FLOATS.to("meta"), False, "meta"),
        (tv_tensors.Mask(BYTES), False, "not its Mask"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(image, deep_images, message):
    with pytest.raises(detsan.DetsanError, match=message):
        tensor_values(image, deep_images)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["gpu", "mps", "cuda:-1", "cuda:99", 99, torch.device("meta")])
def test_a_device_that_cannot_be_used_is_refused(run, blocks, tmp_path, device):
    with pytest.raises(detsan.DetsanError, match=r"must be cpu, cuda or cuda:N|cannot use cuda:99"):
        detsan.predict(run.folder, blocks / "val", out=tmp_path / "found", device=device)
    assert not (tmp_path / "found").exists()


def result(names=("cat", "dog"), size_hw=(600, 800), min_score=0.5):
    """Two objects with masks on a black image: at the top left, and at the bottom right."""
    boxes = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]])
    boxes = boxes * torch.tensor(size_hw[::-1] * 2)
    found = Detections(boxes, torch.arange(2), torch.tensor([0.9, 0.6]), torch.ones(2, 8, 8), boxes)
    image = compressed(np.broadcast_to(np.uint8(0), (*size_hw, 3)))
    return Prediction(found, size_hw, names, [min_score] * 2, image)


@pytest.mark.parametrize(
    ("size_hw", "drawn_wh"),
    [((600, 800), (800, 600)), ((60, 80), (560, 420)), ((900, 9000), (4096, 410))],
)
def test_objects_are_drawn_in_their_places_at_any_size(size_hw, drawn_wh):
    picture = pickle.loads(pickle.dumps(result(size_hw=size_hw))).draw()
    assert (picture.mode, picture.size) == ("RGB", drawn_wh)

    def at(x, y):
        return picture.getpixel((round(x * picture.width), round(y * picture.height)))

    assert (at(0.4, 0.3), at(0.9, 0.8)) == (color_of(0), color_of(1))
    assert at(0.25, 0.25) != at(0.75, 0.75) != at(0.75, 0.25) == (0, 0, 0)


@pytest.mark.slow
def test_a_result_keeps_a_small_copy_of_its_image(predictor, run, blocks):
    frame = np.array(Image.open(blocks / "val" / "val1.png"))
    found, expected = predictor(frame), predictor(frame).draw()
    large = predictor(np.array(Image.fromarray(frame).resize((1280, 960))))
    assert len(pickle.dumps(large)) < 1280 * 960 * 3 / 10
    frame[:] = 255
    assert found.draw() == expected
    bare = detsan.Predictor(run.folder, pictures=False)([frame])
    assert "<img" not in bare._repr_html_() + bare[0]._repr_html_()
    with pytest.raises(detsan.DetsanError, match="pictures=False"):
        bare[0].draw()


def test_the_plain_text_is_one_short_line():
    assert (
        repr(result(["a\nb", "c"]))
        == r"<Prediction of 2 objects in 800 x 600 px: 1 'a\nb' and 1 'c'>"
    )
    assert repr(result(min_score=1)) == "<Prediction of 0 objects in 800 x 600 px>"


@pytest.mark.slow
def test_a_notebook_shows_pictures_and_class_names_as_text(tmp_path):
    name, many = "<i>cat</i> & $x$", Predictions([result(size_hw=(60, 80))] * 14)
    shown = {"one": result([name, "dog"]), "none": result(min_score=1), "many": many[1:]}
    cells = "".join(f"<div id={key}>{value._repr_html_()}</div>" for key, value in shown.items())
    assert "<script" not in cells
    assert "<style" not in cells
    (page := tmp_path / "page.html").write_text(f"<body style='color: #eee'>{cells}")
    with opened(page) as browser:
        table = visible(browser, "#one td")
        assert [cell.text for cell in table] == [name, "1", "0.90", "dog", "1", "0.60"]
        assert "238, 238, 238" in table[0].value_of_css_property("color")
        assert "The best score is 0.9" in visible(browser, "#none")[0].text
        assert visible(browser, "#many")[0].text.startswith("26 objects in 13 images")
        widths = browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
        assert widths == [640, 640, *[280] * 9]
