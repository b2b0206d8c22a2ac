"""A code page is only a guess, so its bytes must survive even if the guess is wrong."""

import json

import pytest
from dataset_files import ROW, annotation, coco_document, photo, rules, write, write_yolo

import detsan

NAMES = [
    ("gbk", "汽车"),
    ("big5", "貓"),
    ("shift_jis", "自動車"),
    ("euc-kr", "자동차"),
    ("cp874", "รถยนต์"),
    ("cp1250", "ciężarówka"),
    ("cp1251", "машина"),
    ("cp1252", "fût"),
]


@pytest.mark.parametrize(("encoding", "name"), NAMES)
def test_an_edited_file_keeps_its_code_page(source, repaired, encoding, name):
    boxes = [annotation(), annotation(id=2, bbox=[1, 1, 0, 0])]
    document = coco_document(boxes, categories={1: name})
    photo(source / "a.jpg")
    write(source / "a.json", json.dumps(document, ensure_ascii=False).encode(encoding))
    written = json.loads(repaired(source).files["a.json"].decode(encoding))
    assert (written["categories"][0]["name"], len(written["annotations"])) == (name, 1)


@pytest.mark.parametrize(("encoding", "name"), NAMES)
def test_a_list_of_classes_keeps_its_bytes(source, repaired, encoding, name):
    write_yolo(source, {"train/a": ROW}, None)
    write(source / "classes.txt", f"{name}\rdog\r".encode(encoding))
    copy = repaired(source)
    assert copy.files["classes.txt"].split() == [name.encode(encoding), b"dog"]
    assert "file-encoding" in copy.left


def test_converting_guessed_names_is_unsafe(source, tmp_path):
    photo(source / "a.jpg")
    write(source / "boxes.csv", "a.jpg,1,1,20,20,машина\n".encode("cp1251"))
    with pytest.raises(detsan.DetsanError, match="CP1251, which is a guess"):
        detsan.fix(source, out=tmp_path / "out", to="yolo")
    detsan.fix(source, out=tmp_path / "out", to="yolo", unsafe_fixes=True)
    assert detsan.check(tmp_path / "out").summary["objects_per_class"] == {"машина": 1}


def test_bytes_that_cannot_be_decoded_are_not_replaced(source, tmp_path):
    write_yolo(source, {"train/a": b"# \xff\0\1\2\n" + f"{ROW}\n{ROW}\n".encode()}, None)
    with pytest.raises(detsan.DetsanError, match="Save it as UTF-8"):
        detsan.fix(source, out=tmp_path / "out")


def test_an_empty_list_of_classes_is_reported(source):
    write_yolo(source, {"train/a": ROW}, None)
    write(source / "classes.txt", "")
    assert rules(detsan.check(source).findings) == ["annotation-missing"]
