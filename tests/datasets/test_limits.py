import os
import struct
import zlib

import pytest
from dataset_files import (
    ROW,
    annotation,
    errors_and_warnings,
    voc_object,
    write,
    write_coco,
    write_voc,
    write_yolo,
)
from PIL import Image

from detsan.datasets import limits, read_dataset
from detsan.errors import DetsanError

CONFIG = "train: images/train\nnames: [cat]\n"
ALIAS_BOMB = "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(30))


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("file", "limit"),
    [("labels/train/a.txt", limits.MAX_TEXT_BYTES), ("data.yaml", limits.MAX_YAML_BYTES)],
)
def test_an_oversized_file_is_a_finding(tmp_path, file, limit):
    write_yolo(tmp_path, {"train/a": ROW, "train/b": ROW})
    os.truncate(tmp_path / file, limit + 1)
    (finding,) = errors_and_warnings(tmp_path)
    assert f"the limit is {limit >> 20} MiB" in finding.message


def test_oversized_json_and_xml_are_not_read(tmp_path):
    os.truncate(write_coco(tmp_path / "coco", [annotation()]), limits.MAX_JSON_BYTES + 1)
    with pytest.raises(DetsanError, match="the limit is 16,384 MiB"):
        read_dataset(tmp_path / "coco")
    os.truncate(write_voc(tmp_path / "voc", "a", voc_object()), limits.MAX_XML_BYTES + 1)
    assert "the limit is 32 MiB" in errors_and_warnings(tmp_path / "voc")[0].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [("x: " + "[" * 50_000, "100 levels"), ("l0: &l0 x\n" + ALIAS_BOMB, "100 aliases")],
    ids=["deep", "aliases"],
)
def test_malicious_yaml_is_rejected(tmp_path, content, cause):
    write_yolo(tmp_path, {"train/a": ROW}, CONFIG + content)
    (finding,) = errors_and_warnings(tmp_path)
    assert cause in finding.message


def test_yaml_tags_do_not_run_and_plain_aliases_work(tmp_path):
    tag = f"x: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    write_yolo(tmp_path, {"train/a": ROW}, f"all: &all [cat]\nnames: *all\ntrain: images\n{tag}")
    assert read_dataset(tmp_path).class_names == ("cat",)
    assert not (tmp_path / "made").exists()


def test_xml_entities_are_not_expanded(tmp_path):
    secret = write(tmp_path / "secret", "hidden")
    file = write_voc(tmp_path, "a", voc_object(name="&x;"))
    write(file, f'<!DOCTYPE a [<!ENTITY x SYSTEM "{secret.as_uri()}">]>{file.read_text()}')
    (finding,) = errors_and_warnings(tmp_path)
    assert "entities, which are not expanded" in finding.message


@pytest.mark.parametrize(("side", "refused"), [(30_000, False), (33_000, True), (90_000, True)])
def test_detsans_pixel_limit_replaces_that_of_pillow(tmp_path, side, refused):
    usual = Image.MAX_IMAGE_PIXELS
    write_yolo(tmp_path, {"train/a": ROW})
    write(tmp_path / "images/train/a.jpg", png_header(side))
    found = errors_and_warnings(tmp_path, "decode" if refused else "headers")
    assert ["limit of 1,073,741,824 pixels" in f.message for f in found] == [True] * refused
    assert usual == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("size", [[0, 0], [-1, -1], [2**40, 2**40]])
def test_a_mask_of_an_impossible_size(tmp_path, size):
    mask = {"size": size, "counts": [0, 1]}
    write_coco(tmp_path, [annotation(segmentation=mask, area=1, iscrowd=1)])
    (finding,) = errors_and_warnings(tmp_path)
    assert "its size is" in finding.message


def test_folders_nested_too_deeply(tmp_path):
    tmp_path.joinpath(*"d" * (limits.MAX_NESTING + 1)).mkdir(parents=True)
    with pytest.raises(DetsanError, match="limit of 100 folders"):
        read_dataset(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("file", ["labels/train/a.txt", "images/train/a.jpg"])
def test_a_link_to_a_pipe_is_not_waited_for(tmp_path, file):
    write_yolo(tmp_path, {"train/a": ROW, "train/b": ROW})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / file).unlink()
    (tmp_path / file).symlink_to(tmp_path / "pipe")
    (finding,) = errors_and_warnings(tmp_path)
    assert "not a regular file" in finding.message
