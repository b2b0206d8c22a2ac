import numpy as np
import pytest
from dataset_files import HEIGHT, ROW, WIDTH, photo, rules, save, split_files, write, write_yolo

from detsan.datasets import load_masks, read_dataset

BOTH = {"train/a": ROW, "val/a": "1 0.5 0.5 0.5 0.5"}
SPLITS = {"train": ["images/train/a.jpg"], "val": ["images/val/a.jpg"]}


def test_boxes_and_polygons_keep_their_lines(tmp_path):
    write_yolo(tmp_path, {"train/a": f"{ROW}\n\n1 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5\n"})
    dataset = read_dataset(tmp_path)
    assert dataset.objects.boxes.tolist() == [[0.5, 0.5, 0.25, 0.25], [0.5, 0.375, 0.5, 0.25]]
    assert dataset.objects.label.tolist() == [0, 1]
    assert str(dataset.locate_object(1)) == f"{tmp_path}/labels/train/a.txt:3"
    (mask,) = load_masks(dataset, [1], (HEIGHT, WIDTH))
    assert mask[12:24, 16:48].all()
    assert mask.sum() == 12 * 32


@pytest.mark.parametrize(
    "config",
    [
        "train: images/train\nval: images/val\nnames: [cat, 'no']",
        "\ufeffpath: /content/gone\r\ntrain: images/train\r\nval: images/val\r\nnames: [cat, no]",
        "train: ../images/train\nval: [./images/val/]\ntest:\nnames:\n\t0: cat\n\t1: no",
        "train: D:\\x\\images\\train\nvalid: /home/x/images/val\nnames:\u00a0[cat, no]",
        "train: ../train/images\nval: ../valid/images\nnames: [cat, no]",
    ],
)
def test_configs_as_people_write_them(tmp_path, config):
    write_yolo(tmp_path, BOTH, config)
    for path in (tmp_path, tmp_path / "data.yaml"):
        dataset = read_dataset(path)
        assert split_files(dataset) == SPLITS
        assert dataset.class_names == ("cat", "no")
        assert dataset.objects.label.tolist() == [0, 1]
        assert not dataset.findings


@pytest.mark.parametrize("config", ["path: {0}\ntrain: images/train", "train: {0}/images/train"])
def test_a_config_may_be_in_another_folder_than_its_data(tmp_path, config):
    write_yolo(tmp_path / "data", BOTH, config=None)
    file = write(tmp_path / "configs/pets.yaml", config.format(tmp_path / "data") + "\nnc: 2")
    dataset = read_dataset(file)
    assert dataset.image_path(0) == tmp_path / "data/images/train/a.jpg"
    assert len(dataset.objects) == 1


def test_bare_folders_among_stray_files(tmp_path):
    write_yolo(tmp_path, BOTH, config=None)
    write(tmp_path / "labels/train/classes.txt", "cat\ndog\n")
    write(tmp_path / "labels/train/README.txt", "Version 2")
    write(tmp_path / "images/train/._a.jpg", b"\0\5")
    write(tmp_path / "notes.json", '{"categories": [], "info": {}}')
    photo(tmp_path / "preview.jpg")
    save(tmp_path / "masks/train/a.png", np.zeros((4, 4), np.uint8))
    dataset = read_dataset(tmp_path)
    assert split_files(dataset) == SPLITS
    assert dataset.class_names == ("cat", "dog")
    assert not dataset.findings


def test_darknet_as_cvat_exports_it(tmp_path):
    photo(tmp_path / "obj_train_data/a.JPG")
    write(tmp_path / "obj_train_data/a.txt", ROW.encode("utf-16"))
    write(tmp_path / "train.txt", "data\\obj_train_data\\a.JPG\r\ndata/obj_train_data/gone.jpg")
    write(tmp_path / "obj.names", "fût\r\n".encode("cp1252"))
    write(tmp_path / "obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names")
    dataset = read_dataset(tmp_path / "obj.data")
    assert dataset.class_names == ("fût",)
    assert dataset.objects.image.tolist() == [0]
    assert [dataset.image_path(n).exists() for n in dataset.splits["train"]] == [True, False]


def test_an_image_in_two_splits_is_one_row(tmp_path):
    write_yolo(tmp_path, {"train/a": ROW}, "train: images/train\nval: images/train\nnc: 1")
    dataset = read_dataset(tmp_path)
    assert (len(dataset.images), len(dataset.objects)) == (1, 1)
    assert set(dataset.splits) == {"train", "val"}


def test_keypoints_are_not_a_polygon(tmp_path):
    config = "train: images/train\nnc: 1\nkpt_shape: [1, 2]"
    write_yolo(tmp_path, {"train/a": f"{ROW} 0.1 0.2"}, config)
    dataset = read_dataset(tmp_path)
    assert dataset.objects.boxes.tolist() == [[0.5, 0.5, 0.25, 0.25]]
    assert not dataset.has_masks


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 0,5 0,5 0,2 0,2", "decimal comma"),
        ("0,0.5,0.5,0.2,0.2", "separated by commas"),
        ("0 0.5 0.5", "3 values"),
        ("cat 0.5 0.5 0.2 0.2", "not a row of numbers"),
        ("0.5 0.5 0.2 0.2 1", "not a class number"),
    ],
)
def test_a_bad_row_names_its_cause_and_does_not_hide_others(tmp_path, row, cause):
    write_yolo(tmp_path, {"train/a": f"{row}\n1.0\t5e-1  0.5 0.2 0.2 ", "train/b": row})
    dataset = read_dataset(tmp_path)
    assert dataset.objects.line.tolist() == [2]
    assert rules(dataset.findings) == ["annotation-syntax"] * 2
    assert cause in dataset.findings[0].message
    assert dataset.findings[0].location.line == 1
    assert dataset.images.damaged.tolist() == [False, True]


def test_labels_with_no_image_do_not_match_one_in_another_split(tmp_path):
    write_yolo(tmp_path, {"train/a": ROW, "val/b": None, "val/c": ROW}, config=None)
    orphan = write(tmp_path / "labels/train/b.txt", ROW)
    dataset = read_dataset(tmp_path)
    assert len(dataset.objects) == 2
    assert [(f.rule, f.location.file) for f in dataset.findings] == [("image-missing", str(orphan))]


def test_a_missing_split_is_an_error_unless_it_is_the_test_split(tmp_path):
    write_yolo(tmp_path, {"train/a": ROW}, "train: images/train\nval: gone\ntest: gone\nnc: 1")
    assert [finding.severity for finding in read_dataset(tmp_path).findings] == ["error", "note"]


def test_broken_yaml_names_its_line_and_the_labels_are_still_read(tmp_path):
    write_yolo(tmp_path, BOTH, "train: images/train\nnames: a: b")
    dataset = read_dataset(tmp_path)
    (finding,) = dataset.findings
    assert (finding.rule, finding.location.line) == ("annotation-syntax", 2)
    assert split_files(dataset) == SPLITS


@pytest.mark.parametrize("emptied", ["data.yaml", "val.txt"])
def test_an_empty_file_is_not_skipped(tmp_path, emptied):
    write_yolo(tmp_path, BOTH, "train: images/train\nval: val.txt\nnc: 2")
    file = write(tmp_path / emptied, "")
    findings = [f for f in read_dataset(tmp_path).findings if f.severity != "note"]
    assert [finding.location.file for finding in findings] == [str(file)]


@pytest.mark.parametrize("config", [None, "train: images/train\nval: images/val\nnc: 2"])
def test_labels_of_a_split_that_lost_every_image(tmp_path, config):
    write_yolo(tmp_path, BOTH, config)
    (tmp_path / "images/val/a.jpg").unlink()
    (finding,) = read_dataset(tmp_path).findings
    assert (finding.rule, finding.location.file) == (
        "image-missing",
        f"{tmp_path}/labels/val/a.txt",
    )


def test_every_declared_class_counts_up_to_a_stated_limit(tmp_path):
    write_yolo(tmp_path, {"train/a": "150000 0.5 0.5 0.2 0.2"}, "train: images\nnc: 200000")
    assert read_dataset(tmp_path).objects.label.tolist() == [150_000]
    write(tmp_path / "data.yaml", "train: images\nnc: 99999999999")
    (finding,) = read_dataset(tmp_path).findings
    assert finding.message.endswith("99,999,999,999 classes, and the limit is 1,000,000")


@pytest.mark.parametrize("names", ["[ve\u0301lo]", "obj.names"])
def test_accents_in_names_are_composed(tmp_path, names):
    write_yolo(tmp_path, {"train/a": ROW}, f"train: images/train\nnames: {names}\n")
    write(tmp_path / "obj.names", "ve\u0301lo\n")
    assert read_dataset(tmp_path).class_names == ("v\xe9lo",)


def test_a_config_may_merge_shared_settings(tmp_path):
    for split in "train", "val":
        photo(
            tmp_path / "images" / split / "a.jpg",
        )
        write(tmp_path / "labels" / split / "a.txt", ROW)
    shared = "shared: &shared {val: images/val, names: [cat], train: elsewhere}"
    dataset = read_dataset(
        write(tmp_path / "data.yaml", f"{shared}\n<<: *shared\ntrain: images/train")
    )
    assert (list(dataset.class_names), sorted(dataset.splits)) == (["cat"], ["train", "val"])
    assert not [*dataset.findings, *dataset.compatibility]
