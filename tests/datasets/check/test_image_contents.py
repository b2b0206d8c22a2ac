import numpy as np
import pytest
import tifffile
from dataset_files import ROW, errors_and_warnings, id_map, photo, voc_object, write, write_voc

import detsan
from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training
from detsan.errors import DetsanError


def write_tiff(root, stem, shape=(48, 64), dtype=np.uint16, **options):
    write(root / f"labels/{stem}.txt", ROW)
    (root / "images").mkdir(exist_ok=True)
    values = np.random.default_rng(list(stem.encode())).uniform(0, 255, shape).astype(dtype)
    tifffile.imwrite(root / f"images/{stem}.tif", values, **options)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "data"
    write_tiff(root, "plain", dtype=np.float64)
    write_tiff(root, "two", (2, 48, 64), imagej=True)
    write_tiff(root, "five", (48, 64, 5), photometric="minisblack", planarconfig="contig")
    write_tiff(root, "stack", (7, 48, 64), imagej=True, metadata={"axes": "ZYX"})
    write_tiff(root, "bytes", dtype=np.uint8)
    return root


def named(findings):
    return {(f.rule, f.samples[0].file) for f in findings if f.severity != "note"}


@pytest.mark.parametrize("depth", ["decode", "headers"])
def test_stacks_unread_channels_and_mixed_depths(root, depth):
    assert named(errors_and_warnings(root, depth)) == {
        ("image-channels-unused", "images/five.tif"),
        ("image-stack", "images/stack.tif"),
        ("image-range", "images/bytes.tif"),
    }


def test_neither_training_nor_fix_drops_them(root, tmp_path):
    assert filter_for_training(read_dataset(root)).usable_images.all()
    detsan.fix(root, out=tmp_path / "fixed", unsafe_fixes=True)
    assert len(read_dataset(tmp_path / "fixed").images) == 5


def test_checking_chosen_channels(root):
    assert named(
        detsan.check(
            root, channels=1, select=["image-unreadable", "image-channels-unused"]
        ).findings
    ) == {("image-unreadable", f"images/{stem}.tif") for stem in ("plain", "stack", "bytes")}
    with pytest.raises(DetsanError, match="channel 5 is to be read"):
        detsan.check(root, channels=5)


def test_a_mask_that_is_a_stack(tmp_path):
    photo(tmp_path / "images/a.jpg")
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/a.tif", [id_map((1, 4, 4)), id_map((1, 20, 20))])
    assert named(errors_and_warnings(tmp_path)) == {("image-stack", "images/a.jpg")}


def test_an_xml_file_describes_only_the_image_that_it_names(tmp_path):
    write_voc(tmp_path, "a", voc_object())
    photo(tmp_path / "JPEGImages/a.bmp")
    dataset = read_dataset(tmp_path)
    assert [dataset.images.file[n] for n in dataset.objects.image] == ["JPEGImages/a.jpg"]


def test_a_clean_dataset_has_class_counts_and_sample_pictures(tmp_path):
    for stem, name in zip("abc", ["細胞", "細胞", "dust"], strict=True):
        write_voc(tmp_path / "data", stem, voc_object(name=name))
    report = detsan.check(tmp_path / "data", html=tmp_path / "page.html")
    assert (report.findings, report.summary["objects_per_class"]) == ([], {"dust": 1, "細胞": 2})
    assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 3


@pytest.mark.parametrize(("no_data", "found"), [("nan", []), ("-9999", ["image-range"] * 2)])
def test_nan_is_a_fault_unless_it_is_the_no_data_value(tmp_path, no_data, found):
    for stem in "ab":
        write_tiff(tmp_path, stem, dtype=np.float32, extratags=[(42113, "s", 0, no_data)])
        tifffile.memmap(tmp_path / f"images/{stem}.tif")[:8] = np.nan
    assert [finding.rule for finding in errors_and_warnings(tmp_path)] == found
