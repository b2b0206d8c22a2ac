import pytest
from dataset_files import photo, rules, split_files, voc_object, voc_text, write, write_voc

from detsan.datasets import read_dataset


def test_objects_flags_and_lines(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    first = voc_object(name=" dog ", extra=f"<difficult>1</difficult>{part}")
    file = write_voc(tmp_path, "a", first, f"<!-- {voc_object()} -->", voc_object((1.5, 2, 3, 4)))
    dataset = read_dataset(tmp_path)
    assert dataset.class_names == ("cat", "dog")
    assert dataset.objects.boxes.tolist() == [[10, 10, 30, 30], [1.5, 2, 3, 4]]
    assert dataset.objects.label.tolist() == [1, 0]
    assert dataset.objects.difficult.tolist() == [True, False]
    assert str(dataset.locate_object(1)) == f"{file}:4"


@pytest.mark.parametrize("lists", ["train val trainval", "trainval val", "train trainval"])
def test_trainval_is_not_a_third_split(tmp_path, lists):
    members = {"train": "a b\n", "val": "c.jpg\r\n", "trainval": "a b\nc\n"}
    for stem in ("a b", "c"):
        write_voc(tmp_path, stem, voc_object())
    for name in lists.split():
        write(tmp_path / f"ImageSets/Main/{name}.txt", members[name])
    write(tmp_path / "ImageSets/Main/cat_train.txt", "c -1")
    expected = {"train": ["JPEGImages/a b.jpg"], "val": ["JPEGImages/c.jpg"]}
    assert split_files(read_dataset(tmp_path)) == expected


def test_a_listed_name_with_no_image_is_reported(tmp_path):
    write_voc(tmp_path, "a", voc_object())
    write(tmp_path / "ImageSets/Main/train.txt", "a\ngone")
    (finding,) = read_dataset(tmp_path).findings
    assert (finding.rule, finding.location.line) == ("image-missing", 2)


def test_files_beside_their_images_with_stale_names(tmp_path):
    for image, xml, written in [("a.PNG", "a", "b.jpg"), ("b.jpg", "other", "C:\\x\\b.jpg")]:
        photo(tmp_path / "export/valid" / image)
        write(tmp_path / f"export/valid/{xml}.XML", voc_text(voc_object(name=xml), file=written))
    write(tmp_path / "export/valid/settings.xml", "<settings/>")
    dataset = read_dataset(tmp_path)
    assert split_files(dataset) == {"val": ["export/valid/a.PNG", "export/valid/b.jpg"]}
    assert [dataset.class_names[label] for label in dataset.objects.label] == ["a", "other"]


@pytest.mark.parametrize(
    ("declared", "encoding", "name"),
    [("gbk", "gbk", "汽车"), ("utf-8", "utf-16", "猫"), ("utf-8", "cp1252", "fût")],
)
def test_encodings(tmp_path, declared, encoding, name):
    file = write_voc(tmp_path, "a", voc_object(name=name))
    content = f'<?xml version="1.0" encoding="{declared}"?>\n{file.read_text("utf-8")}'
    write(file, content.encode(encoding))
    assert read_dataset(tmp_path).class_names == (name,)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (voc_object(("1,5", 2, 3, 4)), "decimal comma"),
        (voc_object((1, 2, 3)), "no <ymax>"),
        (voc_object(name=""), "no <name>"),
    ],
)
def test_a_bad_object_does_not_hide_others(tmp_path, entry, cause):
    write_voc(tmp_path, "a", entry, voc_object())
    dataset = read_dataset(tmp_path)
    (finding,) = dataset.findings
    assert cause in finding.message
    assert (finding.location.line, finding.samples[0].file) == (2, "JPEGImages/a.jpg")
    assert dataset.objects.position.tolist() == [1]


@pytest.mark.parametrize(
    "content", ["", "<annotation><object>", '<!DOCTYPE a [<!ENTITY x "y">]><annotation/>']
)
def test_a_broken_file_affects_only_its_image(tmp_path, content):
    write(write_voc(tmp_path, "a"), content)
    write_voc(tmp_path, "b", voc_object())
    dataset = read_dataset(tmp_path)
    assert rules(dataset.findings) == ["annotation-syntax"]
    assert dataset.images.damaged.tolist() == [True, False]
