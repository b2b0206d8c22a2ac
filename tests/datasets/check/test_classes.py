import pytest
from dataset_files import ROW, annotation, errors_and_warnings, rules, write_coco, write_yolo

from detsan.datasets import read_dataset
from detsan.datasets.check import filter_for_training, inspect

SPLITS = "train: images/train\nval: images/val\n"


def rows(*labels):
    return "\n".join(f"{label} {0.1 + n / 20:.2f} 0.5 0.1 0.1" for n, label in enumerate(labels))


def write_pair(root, common, rare, times=8):
    labels = {"train/a": rows(*[0] * times), "train/b": rows(1)}
    write_yolo(root, labels, f"train: images/train\nnames: ['{common}', '{rare}']")


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        ("barrel", "Barrel"),
        ("hard hat", "hard_hat"),
        ("hard hat", "hardhat "),
        ("barrel", "barrel"),
        ("barrel", "barel"),
        ("barrel", "barrle"),
        ("helmet", "helnet"),
        ("red car", "red cars"),
    ],
)
def test_the_rarer_spelling_is_reported_and_kept(tmp_path, common, rare):
    write_pair(tmp_path, common, rare)
    subset = filter_for_training(read_dataset(tmp_path))
    (finding,) = subset.findings
    assert finding.rule == "class-name-variant"
    assert [sample.file for sample in finding.samples] == ["images/train/b.jpg"]
    assert subset.usable_objects.all()


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        ("horse", "house"),
        ("cat", "car"),
        ("basket", "casket"),
        ("helmet", "no-helmet"),
        ("grade I", "grade II"),
        ("speed limit 30", "speed limit 80"),
        ("1_11", "11_1"),
        ("K", "k"),
        ("CD4+", "CD4-"),
    ],
)
def test_different_words_are_not_typos(tmp_path, common, rare):
    write_pair(tmp_path, common, rare)
    assert not errors_and_warnings(tmp_path)


def test_a_typo_must_be_rare(tmp_path):
    write_pair(tmp_path, "carton", "cartoon", times=2)
    assert not errors_and_warnings(tmp_path)


def test_a_spelling_for_each_split_is_one_finding(tmp_path):
    for split, name in {"train": "cat", "val": "Cat"}.items():
        write_coco(tmp_path, [annotation(area=400, iscrowd=0)], split, categories={1: name})
    assert rules(errors_and_warnings(tmp_path)) == ["class-name-variant"]


@pytest.mark.parametrize(("both", "one"), [("train", "val"), ("val", "train")])
def test_a_class_in_only_one_split(tmp_path, both, one):
    write_yolo(tmp_path, {f"{both}/a": rows(0, 1), f"{one}/a": ROW}, f"{SPLITS}names: [a, b, c]")
    (finding,) = errors_and_warnings(tmp_path)
    assert finding.message == f"'b' is in {both} but not in {one}"


def test_rare_classes_in_a_long_tail_are_only_a_note(tmp_path):
    write_yolo(tmp_path, {"train/a": rows(0, 1, 2, 3), "val/a": rows(0, 4, 5)}, f"{SPLITS}nc: 6")
    findings = inspect(read_dataset(tmp_path)).findings()
    assert {(f.rule, f.severity) for f in findings} == {("class-missing-from-split", "note")}
    assert [f.evidence["classes"] for f in findings] == [["4", "5"], ["1", "2", "3"]]
