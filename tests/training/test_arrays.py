import numpy as np
import pytest
from PIL import Image

import detsan
from detsan.training.prediction.arrays import as_in_training

PHOTO = np.random.default_rng(0).integers(20, 120, (24, 32, 3), np.uint8)
FORMS = [
    *(PHOTO.astype(kind) for kind in (np.int32, np.int64, np.float32, np.float64)),
    *((PHOTO / 255).astype(kind) for kind in (np.float16, np.float32, np.float64)),
]


@pytest.mark.slow
def test_a_predictor_gives_one_result_for_a_photo_of_any_type(blocks, run, capsys):
    photo = np.array(Image.open(blocks / "val" / "val1.png")) // 4 * 3 + 9
    predictor = detsan.Predictor(run.folder, min_score=0)
    expected = predictor(photo).scores
    assert len(expected)
    for form in (photo.astype(np.int64), photo + np.float32(0.3), (photo + 0.3) / 255):
        assert np.array_equal(predictor(form).scores, expected)
    assert not capsys.readouterr().err
    predictor((photo - 70.0) / 20)
    assert "do not normalize" in capsys.readouterr().err
    predictor(photo / 255 - 0.1)
    assert "are clipped" in capsys.readouterr().err


@pytest.mark.parametrize("form", FORMS)
def test_only_a_model_of_deep_images_stretches_the_values_of_bytes(form):
    for deep_images in (False, None):
        assert as_in_training(form, deep_images).tobytes() == PHOTO.tobytes()
    assert as_in_training(form, True) is form


def test_what_may_be_a_deep_image_is_unchanged():
    for form in (PHOTO.astype(np.uint16), PHOTO / 301, PHOTO + 0.3):
        assert as_in_training(form, None) is form
    for form in (PHOTO * np.int64(9), np.full((4, 4), np.nan), (PHOTO - 30.0) / 40):
        assert as_in_training(form, False) is form
