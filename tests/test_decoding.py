"""Text in any encoding, through each reader of text."""

import io
import json
import subprocess
import sys

import pytest
from dataset_files import photo, rules, write

import detsan
from detsan.crashlogs import read_lines
from detsan.datasets import read_dataset
from detsan.decoding import UTF8, decode, encoding_of
from detsan.findings.policy import load_config

NAMES = {
    "gbk": ("汽车", "行人", "自行车"),
    "big5": ("汽車", "行人", "腳踏車"),
    "shift_jis": ("自動車", "歩行者", "バス"),
    "euc-kr": ("자동차", "사람", "자전거"),
    "cp1251": ("машина", "человек", "автобус"),
    "cp1252": ("Fußgänger", "Straße", "Anhänger"),
}


@pytest.mark.parametrize("encoding", NAMES)
def test_class_names_in_a_code_page_are_read_and_called_a_guess(tmp_path, encoding):
    photo(tmp_path / "a.jpg")
    rows = "".join(f"a.jpg,1,1,20,20,{name}\n" for name in NAMES[encoding])
    write(tmp_path / "boxes.csv", rows.encode(encoding))
    dataset = read_dataset(tmp_path)
    assert set(dataset.class_names) == set(NAMES[encoding])
    assert [(f.rule, f.severity) for f in dataset.findings] == [("file-encoding", "warning")]


@pytest.mark.parametrize("before", [0, 20_000, 300_000, 3_000_000])
def test_utf_8_is_found_wherever_it_starts(before):
    text = "\x1b[0m" + "0 0.5 0.5\n" * (before // 10) + "é"
    assert decode(text.encode()) == text
    assert list(read_lines(io.BytesIO(text.encode()), "log"))[-1].text == "é"


@pytest.mark.parametrize(
    "data", [b"", b"cat\x1a" + b" dog" * 99, b'<?xml version="1.0" encoding="iso-8859-1"?><a/>']
)
def test_ascii_is_utf_8(data):
    assert encoding_of(data) == UTF8


def test_a_declared_encoding_is_no_guess():
    text = '<?xml version="1.0" encoding="gbk"?><name>汽车</name>'
    assert not encoding_of(text.encode("gbk")).is_guess


def test_utf_8_at_the_end_of_a_large_coco_file(tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(9000)]
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}
    document = {"images": images, "annotations": [box], "categories": [{"id": 1, "name": "é"}]}
    report = detsan.check(write(tmp_path / "a.json", json.dumps(document, ensure_ascii=False)))
    assert report.summary["objects_per_class"] == {"é": 1}
    assert "file-encoding" not in rules(report.findings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config(tmp_path, encoding):
    write(tmp_path / "pyproject.toml", "# Zoë\n[tool.detsan]\nbundles = false\n".encode(encoding))
    assert load_config(tmp_path).values == {"bundles": False}


def test_chardet_is_imported_only_to_read_text():
    imports = "import sys, detsan.cli, detsan.crashlogs.exceptions, detsan.findings.policy"
    code = f"{imports}; assert 'chardet' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("declared", "name"), [("windows-1250", "łódź"), ("koi8-r", "машина"), ("euc-jp", "自動車")]
)
@pytest.mark.parametrize("is_true", [True, False])
def test_xml_may_declare_any_encoding(declared, name, is_true):
    text = f'<?xml version="1.0" encoding="{declared}"?><name>{name}</name>'
    data = text.encode(declared if is_true else "utf-8")
    assert (decode(data), encoding_of(data).is_guess) == (text, False)
