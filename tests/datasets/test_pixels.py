import numpy as np
import pytest
from dataset_files import photo, save, voc_object, write, write_voc
from PIL import Image

from detsan.datasets import find_images, load_image, read_dataset, read_pixels
from detsan.errors import DetsanError

GRAY = np.array([[0, 51, 255]], np.uint8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *(
            (f"{mode}.png", Image.fromarray(GRAY).convert(mode))
            for mode in ("L", "LA", "RGBA", "P")
        ),
        ("cmyk.tif", Image.fromarray(GRAY).convert("CMYK")),
        ("12-bit.png", GRAY.astype(np.uint16) * 16),
        ("float.tif", GRAY.astype(np.float32) / 255),
        ("signed.tif", GRAY.astype(np.float32) - 100),
    ],
)
def test_every_kind_of_image_becomes_rgb_bytes(tmp_path, name, image):
    pixels = read_pixels(save(tmp_path / name, image))
    assert pixels.dtype == np.uint8
    assert pixels.tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("declared_hw", "loaded_hw"), [((64, 48), (64, 48)), ((48, 64), (48, 64)), ((0, 0), (64, 48))]
)
def test_exif_orientation_follows_the_annotations(tmp_path, declared_hw, loaded_hw):
    write_voc(tmp_path, "a", voc_object(), height=declared_hw[0], width=declared_hw[1])
    photo(tmp_path / "JPEGImages/a.jpg", orientation=6)
    assert load_image(read_dataset(tmp_path), 0).shape == (*loaded_hw, 3)


def test_an_unreadable_image_is_named(tmp_path):
    with pytest.raises(DetsanError, match=r"a\.jpg: it is not an image"):
        read_pixels(write(tmp_path / "a.jpg", "<html>"))


def test_finding_images(tmp_path):
    with pytest.raises(DetsanError, match="no image under"):
        find_images(tmp_path)
    images = [photo(tmp_path / "a.JPG"), photo(tmp_path / "more/b.png")]
    write(tmp_path / "__MACOSX/a.jpg", "")
    (tmp_path / "more/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == images
    assert find_images(images[1]) == images[1:]
