import codecs
import shutil

import numpy as np
import pytest
import yaml
from dataset_files import ROW, photo, real_data, save, write, write_yolo
from PIL import Image

import detsan
from detsan.datasets.formats.yolo.editor import corrected_row
from detsan.datasets.segmentation import area_of

LABELS = "labels/train/a.txt"
FLAT = "0 0.5 0.5 0 0.2"


def test_only_the_invalid_rows_change(source, repaired):
    rows = ["# by hand", f"{ROW}\t", "1\t0.9  0.50 0.4 .2 # edge", FLAT, ROW, "0 nan 0.5 0.1 0.1"]
    write_yolo(source, {"train/a": "\r\n".join(rows), "train/b": ROW}, None)
    copy = repaired(source)
    assert copy.text(LABELS) == f"# by hand\r\n{ROW}\t\r\n1\t0.850000  0.50 0.300000 .2 # edge\r\n"
    assert copy.touched == [LABELS]
    assert copy.left == []


def test_a_problem_found_after_a_fix_is_fixed_and_keeps_its_source_line(source, repaired):
    write_yolo(source, {"train/a": f"{FLAT}\n{FLAT}\n0 0,9 0,5 0,4 0,2\n{ROW}\n"})
    copy = repaired(source)
    assert copy.text(LABELS) == f"0 0.850000 0.5 0.300000 0.2\n{ROW}\n"
    last = copy.repair.changes[-1]
    assert (last.rule, last.location.line) == ("box-outside-image", 3)


@pytest.mark.parametrize(
    ("row", "meaning"),
    [
        ("0 0,5 0,5 0,2 0,2", "0 0.5 0.5 0.2 0.2"),
        ("0,0.5,0.5,0.2,0.2", "0 0.5 0.5 0.2 0.2"),
        ("0, 0.5, 0.5, 0.2, 0.2 # a, b", "0 0.5 0.5 0.2 0.2 # a, b"),
        ("0;0,5;0,5;0,2;0,2", "0 0.5 0.5 0.2 0.2"),
        ("big cat 0.5 0.5 0.2 0.2", "3 0.5 0.5 0.2 0.2"),
        ("0,0,5,0,5,0,2,0,2", None),
        ("0 1,024 500 30 40", None),
        ("0 0,5 0,5", None),
        ("lion 0.5 0.5 0.2 0.2", None),
    ],
)
def test_a_row_is_corrected_only_if_its_meaning_is_clear(row, meaning):
    found = corrected_row(row, {"big cat": 3})
    assert (found and found[1]) == meaning


def test_a_center_on_the_edge_is_moved_in_unless_the_box_is_mostly_outside(source, repaired):
    write_yolo(source, {"train/a": "0 1 0.5 0.4 0.2\n0 1.18 0.5 0.4 0.2\n"})
    assert repaired(source).text(LABELS) == "0 0.900000 0.5 0.200000 0.2\n"


def test_a_polygon_is_cut_along_the_edge(source, repaired):
    write_yolo(source, {"train/a": "0 0.6 0.2 1.4 0.2 0.6 0.6\n"})
    points = np.array(repaired(source).text(LABELS).split()[1:], float).reshape(-1, 2)
    assert points.max(0).tolist() == [1, 0.6]
    assert area_of([points.ravel().tolist()]) == pytest.approx(0.12)


def test_an_emptied_image_is_left_out_and_a_true_background_stays(source, repaired):
    labels = {"train/a": f"{FLAT}\n0 3 3 0.1 0.1", "train/b": ROW, "train/c": "", "train/d": None}
    write_yolo(source, labels, "train: train.txt\nnames: [cat]\n")
    write(source / "train.txt", "".join(f"./images/{stem}.jpg\n" for stem in labels))
    copy = repaired(source)
    assert copy.touched == ["images/train/a.jpg", LABELS, "train.txt"]
    assert copy.text("train.txt").split() == [f"./images/train/{s}.jpg" for s in "bcd"]
    assert "look like background" in copy.repair.changes[0].reason


def test_an_unreadable_image_and_orphaned_labels_are_left_out(source, repaired):
    write_yolo(source, {"train/a": ROW, "train/b": ROW, "train/c": ROW})
    write(source / "images/train/a.jpg", b"not a picture")
    (source / "images/train/b.jpg").unlink()
    assert sorted(repaired(source).files) == [
        "data.yaml",
        "images/train/c.jpg",
        "labels/train/c.txt",
    ]


def test_labels_stay_where_a_whole_split_has_no_images(source, repaired):
    write_yolo(source, {"train/a": ROW}, "train: images/train\nval: images/val\nnames: [cat]\n")
    write(source / "labels/val/b.txt", ROW)
    (source / "images/val").mkdir()
    assert repaired(source).touched == []


def test_a_config_that_cannot_be_read_is_copied_and_reported(source, repaired):
    write_yolo(source, {"train/a": f"{ROW}\n{FLAT}"}, "train: images/train\nnames: [cat\n")
    copy = repaired(source)
    assert (copy.touched, copy.left) == ([LABELS], ["annotation-syntax"])


def test_an_unsafe_fix_removes_a_leaked_image_from_training(source, repaired):
    write_yolo(source, {"train/a": ROW, "train/b": ROW, "val/c": ROW}, None)
    for stem in ("train/a", "val/c"):
        save(source / f"images/{stem}.jpg", Image.radial_gradient("L"))
    assert repaired(source).repair.guessable == ("split-leak",)
    assert repaired(source, unsafe_fixes=True).touched == ["images/train/a.jpg", LABELS]


def test_labels_that_another_image_shares_stay(source, repaired):
    write_yolo(source, {"train/a": ROW})
    write(source / "images/train/a.png", b"")
    assert repaired(source).touched == ["images/train/a.png"]


def test_what_needs_an_unsafe_fix_stays_and_is_reported(source, repaired):
    write_yolo(source, {"train/a": "0 32 24 16 12\n", "train/b": f"{ROW}\n0 0.5\n"})
    copy = repaired(source)
    assert copy.touched == []
    assert sorted(copy.left) == list(copy.repair.guessable) == ["annotation-syntax", "box-units"]
    guessed = repaired(source, unsafe_fixes=True)
    assert guessed.text(LABELS) == "0 0.500000 0.500000 0.250000 0.250000\n"
    assert guessed.text("labels/train/b.txt") == f"{ROW}\n"
    assert not any(change.safe for change in guessed.repair.changes)


def test_classes_counted_from_one_are_shifted_and_not_dropped(source, repaired):
    write_yolo(source, {"train/a": "1 0.2 0.2 0.1 0.1\n2 0.5 0.5 0.1 0.1\n"})
    copy = repaired(source, unsafe_fixes=True)
    assert copy.text(LABELS) == "0 0.2 0.2 0.1 0.1\n1 0.5 0.5 0.1 0.1\n"


def test_select_and_ignore_turn_fixes_off(source, repaired):
    write_yolo(source, {"train/a": f"{ROW}\n{ROW}\n{FLAT}\n"})
    assert repaired(source, select=["box-duplicate"]).text(LABELS) == f"{ROW}\n{FLAT}\n"
    assert repaired(source, ignore=["box-duplicate"]).text(LABELS) == f"{ROW}\n{ROW}\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_becomes_utf_8(source, repaired, encoding):
    config = "train: images/train\nnames: [fût]\n"
    write_yolo(source, {"train/a": ROW.encode(encoding)}, config.encode(encoding))
    copy = repaired(source)
    assert (copy.text("data.yaml"), copy.text(LABELS)) == (config, ROW)


def test_an_edited_file_becomes_utf_8_whatever_is_selected_and_that_is_listed(source, repaired):
    write_yolo(source, {"train/a": codecs.BOM_UTF8 + f"{ROW}\n{FLAT}".encode()})
    copy = repaired(source, select=["box"])
    assert copy.actions == ["drop an object", "save a file as plain UTF-8"]


@pytest.mark.parametrize(
    "paths",
    [
        "path: {source}\ntrain: images/train",
        "path: /another/computer\ntrain: images/train",
        "train: {source}/images/train",
        "train: ../source/images/train",
        "train: 'C:\\yard\\images\\train'",
    ],
)
def test_the_config_points_into_the_copy_whatever_is_selected(source, repaired, paths):
    config = f"# yard\n{paths.format(source=source)}\nnames: [cat]  # one\nown: 1\n"
    write_yolo(source, {"train/a": ROW}, config)
    copy = repaired(source, select=["box"])
    assert copy.text("data.yaml") == "# yard\ntrain: images/train\nnames: [cat]  # one\nown: 1\n"


def test_darknet_files_point_into_the_copy(source, repaired):
    photo(source / "data/obj/a.jpg")
    write(source / "data/obj/a.txt", f"{ROW}\r\n")
    write(source / "data/obj.names", "cat\r\n")
    write(source / "data/train.txt", f"{source}/data/obj/a.jpg\r\ndata\\obj\\gone.jpg\r\n")
    settings = f"classes = 1\ntrain = {source}/data/train.txt\nnames = data/obj.names\n"
    write(source / "data/obj.data", f"{settings}backup = {source}/backup\n")
    copy = repaired(source)
    assert copy.text("data/train.txt") == "data/obj/a.jpg\n"
    assert copy.text("data/obj.data") == settings.replace(f"{source}/", "") + "backup = backup\n"
    assert copy.text("data/obj.names") == "cat\n"
    assert "data/obj/a.txt" not in copy.touched


def test_images_outside_the_folder_are_copied_in(tmp_path, contents):
    write_yolo(tmp_path / "store", {"train/a": f"{ROW}\n{FLAT}\n"}, None)
    train = tmp_path / "store/images/train"
    config = write(tmp_path / "project/data.yaml", f"train: {train}\nnames: [cat]\n")
    write(tmp_path / "project/weights.pt", "not part of the dataset")
    before = contents(tmp_path / "store")
    detsan.fix(config, out=tmp_path / "copy")
    assert contents(tmp_path / "store") == before
    shutil.rmtree(tmp_path / "store")
    files = contents(tmp_path / "copy")
    assert sorted(files) == ["data.yaml", "images/train/a.jpg", LABELS]
    assert yaml.safe_load(files["data.yaml"])["train"] == "images/train"
    assert detsan.check(tmp_path / "copy").summary["objects"] == 1


def test_real_labels_without_images_are_left_out():
    repair = detsan.fix(real_data("coco_yolo_48"), diff=True, select=["image-missing"])
    assert [change.location.file[-7:] for change in repair.changes] == ["656.txt", "659.txt"]
    assert not repair.errors


@pytest.mark.parametrize("name", ["a.jpg", "a.heic"])
def test_an_image_in_a_format_that_is_not_read_keeps_its_labels(source, repaired, name):
    write_yolo(source, {"train/a": ROW, "train/b": ROW})
    (source / "images/train/a.jpg").unlink()
    write(source / "images/train" / name, b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    copy = repaired(source)
    assert (copy.touched, copy.left) == ([], ["image-unreadable"])


def test_an_image_without_permission_stops_the_copy(source, tmp_path, monkeypatch):
    write_yolo(source, {"train/a": ROW, "train/b": ROW})
    monkeypatch.setattr("os.access", lambda path, _: not str(path).endswith("a.jpg"))
    with pytest.raises(detsan.DetsanError, match=r"a\.jpg: Permission denied"):
        detsan.fix(source, out=tmp_path / "out")
