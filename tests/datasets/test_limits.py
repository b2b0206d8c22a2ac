import base64
import csv
import json
import os
import struct
import tracemalloc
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

from detsan.datasets import limits, load_rles, read_dataset
from detsan.datasets.formats.label_studio import decode_brush
from detsan.datasets.formats.reading.xml_tree import parse_xml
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


SIDE = 30_000


def read_cvat(root, shapes, side=SIDE):
    image = f'<image name="a.jpg" width="{side}" height="{side}">{shapes}</image>'
    return read_dataset(write(root / "a.xml", f"<annotations>{image}</annotations>"))


def cvat_mask(*runs, side=SIDE):
    box = f'left="0" top="0" width="{side}" height="{side}"'
    return f'<mask label="a" group_id="1" {box} rle="{",".join(map(str, runs))}"/>'


def peak_bytes(read):
    tracemalloc.start()
    try:
        return read(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_mask_is_read_without_its_pixels(tmp_path):
    dataset, peak = peak_bytes(lambda: read_cvat(tmp_path, cvat_mask(0, SIDE**2) * 2))
    assert dataset.objects.boxes.tolist() == [[0, 0, SIDE, SIDE]]
    assert peak < 50 * limits.MEBIBYTE


def test_a_huge_brush_is_read_without_its_pixels():
    count = 8192**2 * 4
    bits = f"{count:032b}{7:05b}" + "1111" * 4 + ("100" + "1" * 24) * (count >> 16) + "000"
    rle = list(int(bits, 2).to_bytes(len(bits) // 8, "big"))
    edges, peak = peak_bytes(lambda: decode_brush(rle, 8192, 8192))
    assert edges.tolist() == [0, 8192**2]
    assert peak < 50 * limits.MEBIBYTE


ZIGZAG = ";".join(["0,0;1e9,1e9;5,1e9"] * 100)


@pytest.mark.parametrize(
    ("shapes", "side", "cause"),
    [
        (cvat_mask(0, SIDE**2), 64, "does not fit its image of 64 x 64"),
        (cvat_mask(*[SIDE] * SIDE), SIDE, "runs, and the limit is 4,194,304"),
        (cvat_mask(0, 1, side=1), 40_000, "the limit is 1,073,741,824 pixels"),
        (
            cvat_mask(0, 1, side=1) + f'<polygon label="a" group_id="1" points="{ZIGZAG}"/>',
            SIDE,
            "pixels long, and the limit is 4,194,304",
        ),
    ],
    ids=["box", "runs", "image", "outline"],
)
def test_a_mask_past_a_limit_is_a_finding(tmp_path, shapes, side, cause):
    dataset = read_cvat(tmp_path, shapes, side)
    assert cause in dataset.findings[0].message
    assert len(dataset.objects) == 0


@pytest.mark.parametrize(("side", "cause"), [(64, "does not fit"), (SIDE, "limit is 67,108,864")])
def test_a_huge_png_in_labelme_is_not_decoded(tmp_path, side, cause):
    mask = base64.b64encode(png_header(9000)).decode()
    shape = {"label": "a", "shape_type": "mask", "points": [[0, 0], [9, 9]], "mask": mask}
    write(
        tmp_path / "a.json",
        json.dumps({"shapes": [shape], "imageHeight": side, "imageWidth": side}),
    )
    assert cause in read_dataset(tmp_path).findings[0].message


def test_an_endless_outline_is_not_drawn(tmp_path):
    write_coco(tmp_path, [annotation(segmentation=[[0, 0, 1e9, 1e9, 5, 1e9] * 100])])
    with pytest.raises(DetsanError, match="the limit is 4,194,304"):
        load_rles(read_dataset(tmp_path), [0], (SIDE, SIDE))


@pytest.mark.parametrize(("times", "found"), [(23_000, []), (24_000, ["annotation-syntax"])])
def test_check_flags_an_outline_that_is_too_long_to_draw(tmp_path, times, found):
    write_yolo(tmp_path, {"train/a": "0" + " 0 0 1 1 0 1" * times}, config=None)
    assert [f.rule for f in errors_and_warnings(tmp_path)] == found


def test_long_xml_text_is_read_whole():
    text = ("A" * 76 + "\n") * 80_000  # adding each line to a string would take minutes
    assert parse_xml(f"<a> <b>{text}</b>tail</a>").value("b") == text.strip()


def test_a_long_cell_is_read_and_the_limit_of_the_csv_module_is_restored(tmp_path):
    limit, xs = csv.field_size_limit(), [1.125, 30.125, 20.125] * 10_000
    shape = json.dumps({"name": "polygon", "all_points_x": xs, "all_points_y": xs[::-1]})
    cell = shape.replace('"', '""')
    write(
        tmp_path / "via.csv", f'filename,region_shape_attributes,region_attributes\na.jpg,"{cell}",'
    )
    assert read_dataset(tmp_path).objects.boxes.tolist() == [[1.125, 1.125, 30.125, 30.125]]
    assert csv.field_size_limit() == limit
