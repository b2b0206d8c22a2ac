import numpy as np
import pytest
from dataset_files import HEIGHT, WIDTH, id_map, photo, rules, save, split_files, write_masks
from PIL import Image, ImageFilter

from detsan.datasets import load_masks, read_dataset
from detsan.datasets.formats.masks.id_maps import Regions
from detsan.errors import DetsanError

TWO = id_map((1, 0, 0), (2, 56, 40))
ONE = id_map((255, 20, 20))
FOUR_BLOBS = id_map((1, 0, 0), (1, 20, 0), (1, 40, 0), (1, 0, 20))


def with_palette(ids, void=False):
    image = Image.fromarray(ids + void * ONE)
    image.putpalette([0] * 765 + [224, 224, 192])
    return image


def colored(*colors):
    return np.array(colors, np.uint8)[TWO]


@pytest.mark.parametrize(
    "mask",
    [
        TWO,
        TWO.astype(np.uint16) * 256,
        with_palette(TWO),
        with_palette(TWO, void=True),
        colored((0, 0, 0), (0, 0, 200), (200, 0, 0)),
        colored((255, 255, 255), (0, 0, 200), (200, 0, 0)),
        colored((9, 9, 9, 0), (0, 0, 0, 255), (200, 0, 0, 255)),
        colored((0, 0, 0, 255), (1, 1, 1, 255), (2, 2, 2, 255)),
    ],
    ids=["gray", "16-bit", "palette", "void", "rgb", "on-white", "cut-out", "gray-rgba"],
)
def test_kinds_of_id_map(tmp_path, mask):
    write_masks(tmp_path, a=mask)
    dataset = read_dataset(tmp_path)
    assert dataset.objects.boxes.tolist() == [[0, 0, 8, 8], [56, 40, 64, 48]]
    assert (load_masks(dataset, [0, 1], (HEIGHT, WIDTH)) == [TWO == 1, TWO == 2]).all()
    assert not dataset.findings


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
        ("{}.jpg", "{}_mask.png"),
        ("train_images/{}_img.tif", "train_masks/{}_seg.tif"),
        ("set/img/val/{}.JPG", "set/ann/val/{}.png"),
        ("{}/images/frame.png", "{}/masks/frame.png"),
    ],
)
def test_layouts_of_id_maps(tmp_path, image, mask):
    for stem, ids in {"a": TWO, "b": ONE}.items():
        photo(tmp_path / image.format(stem))
        save(tmp_path / mask.format(stem), ids)
    dataset = read_dataset(tmp_path)
    assert list(dataset.images.file) == [image.format("a"), image.format("b")]
    assert dataset.objects.image.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/{0}/images/{0}.png", "train/{0}/masks/{1}.png"),
        ("train/{0}/images/image_0.png", "train/{0}/masks/mask_{1}.png"),
        ("train/images/{0}.png", "train/masks/{0}/{1}.png"),
        ("train/images/{0}.png", "train/masks/{0}_{1}.png"),
    ],
)
def test_layouts_with_one_file_per_object(tmp_path, image, mask):
    for stem in "01":
        photo(tmp_path / image.format(stem))
        for number, ids in enumerate([FOUR_BLOBS, ONE > 0]):
            save(tmp_path / mask.format(stem, number), ids)
    dataset = read_dataset(tmp_path)
    assert split_files(dataset) == {"train": [image.format(0), image.format(1)]}
    assert dataset.objects.boxes.tolist() == [[0, 0, 48, 28], [20, 20, 28, 28]] * 2
    assert dataset.locate_object(3).file == str(tmp_path / mask.format(1, 1))
    assert not dataset.findings


@pytest.mark.parametrize(
    ("reading", "names"),
    [("instances", ["object"] * 2), ("classes", ["3", "3", "7"]), ("components", ["object"] * 2)],
)
def test_mask_readings(tmp_path, reading, names):
    write_masks(tmp_path, a=id_map((3, 0, 0), (3, 30, 30), (7, 8, 0)))
    dataset = read_dataset(tmp_path, masks=reading)
    assert [dataset.class_names[label] for label in dataset.objects.label] == names
    first = {"instances": [0, 0, 38, 38], "classes": [0, 0, 8, 8], "components": [0, 0, 16, 8]}
    assert dataset.objects.boxes[0].tolist() == first[reading]


def test_many_blobs_of_one_value_are_reported_but_an_occluded_object_is_not(tmp_path):
    occluded = id_map((1, 0, 0), (1, 20, 0))
    write_masks(tmp_path, a=FOUR_BLOBS, b=occluded, c=TWO)
    dataset = read_dataset(tmp_path)
    assert rules(dataset.findings) == ["mask-merged"]
    assert dataset.images.damaged.tolist() == [True, False, False]
    assert not read_dataset(tmp_path, masks="instances").findings


def test_two_blobs_are_reported_if_that_is_common_in_the_dataset(tmp_path):
    write_masks(tmp_path, **dict.fromkeys("abc", id_map((255, 0, 0), (255, 20, 0))))
    assert rules(read_dataset(tmp_path).findings) == ["mask-merged"] * 3


def test_smoothed_edges_are_not_objects_but_many_tiny_objects_are(tmp_path):
    specks = np.zeros_like(ONE)
    specks[5, ::2] = np.arange(1, 33)
    write_masks(tmp_path, a=Image.fromarray(ONE).filter(ImageFilter.GaussianBlur(1)), b=specks)
    dataset = read_dataset(tmp_path)
    assert rules(dataset.findings) == ["mask-not-binary"]
    assert dataset.objects.image.tolist() == [1] * 32
    assert read_dataset(tmp_path, masks="components").objects.boxes[0].tolist() == [20, 20, 28, 28]


def test_invalid_files_do_not_stop_the_others_being_read(tmp_path):
    photo(tmp_path / "a/images/a.png")
    for name, mask in {"0": ONE, "1": ONE * 0, "2": ONE[::2], "3": ONE}.items():
        last = save(tmp_path / f"a/masks/{name}.png", mask)
    last.write_bytes(b"")
    dataset = read_dataset(tmp_path)
    assert rules(dataset.findings) == ["mask-empty", "mask-size-mismatch", "image-unreadable"]
    assert len(dataset.objects) == 1


def test_a_mask_with_no_image_is_reported(tmp_path):
    write_masks(tmp_path, a=ONE, b=ONE)
    (tmp_path / "images/b.jpg").unlink()
    assert rules(read_dataset(tmp_path).findings) == ["image-missing"]


def test_two_folders_of_masks_are_ambiguous_unless_one_holds_classes(tmp_path):
    photo(tmp_path / "JPEGImages/a.jpg")
    save(tmp_path / "SegmentationClass/a.png", ONE)
    save(tmp_path / "SegmentationObject/a.png", TWO)
    assert len(read_dataset(tmp_path).objects) == 2
    save(tmp_path / "old_masks/a.png", ONE)
    with pytest.raises(DetsanError, match="has two masks"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_regions_agree_with_scipy(seed):
    ndimage = pytest.importorskip("scipy.ndimage")
    ids = np.random.default_rng(seed).integers(0, 2 + seed % 3, (23, 31))
    blobs = Regions.of(ids).blobs
    expected = set()
    for value in range(1, ids.max() + 1):
        labeled, count = ndimage.label(ids == value, np.ones((3, 3)))
        expected |= {(labeled == n).tobytes("F") for n in range(1, count + 1)}
    runs = [blobs.run_lengths(n) for n in range(len(blobs))]
    assert {np.repeat(np.arange(len(r)) % 2 == 1, r).tobytes() for r in runs} == expected
