"""LabelMe, CVAT, Label Studio, VIA and CSV."""

import base64
import io
import json
import re

import numpy as np
import pytest
from dataset_files import (
    HEIGHT,
    WIDTH,
    errors_and_warnings,
    photo,
    rules,
    split_files,
    voc_object,
    write,
    write_voc,
)
from PIL import Image

import detsan
from detsan.datasets import load_masks, read_dataset
from detsan.errors import DetsanError

BOX = [8, 6, 24, 18]
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax"
TABLE = f"{HEADER}\na.jpg,64,48,fût,8,6,24,18\n"


def shape(kind, points, label="fût", **fields):
    return {"label": label, "points": points, "shape_type": kind, **fields}


def labelme(*shapes):
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps({"shapes": shapes, "imagePath": "..\\old\\a.jpg", **size}, ensure_ascii=False)


def cvat(*shapes, about=""):
    image = f'<image id="0" name="a.jpg" width="{WIDTH}" height="{HEIGHT}" {about}>'
    return "\n".join(["<annotations>", image, *shapes, "</image></annotations>"])


def result(**value):
    return {"original_width": WIDTH, "original_height": HEIGHT, "from_name": "x", "value": value}


def task(*results, image="/data/upload/1/0a1b2c3d-a.jpg", others=()):
    annotations = [{"completed_by": 1, "result": results}, *others]
    return json.dumps([{"id": 7, "annotations": annotations, "data": {"image": image}}])


def via(*regions):
    regions = [{"shape_attributes": s, "region_attributes": a} for s, a in regions]
    return json.dumps({"a.jpg1": {"filename": "a.jpg", "regions": regions}}, ensure_ascii=False)


PERCENT = {"x": 12.5, "y": 12.5, "width": 25, "height": 25}
RECT = {"name": "rect", "x": 8, "y": 6, "width": 16, "height": 12}
VIA_CELL = json.dumps(RECT).replace('"', '""')
FILES = {
    "labelme": ("a.json", labelme(shape("rectangle", [[24, 6], [8, 18]]))),
    "cvat": ("annotations.xml", cvat('<box label="fût" xtl="8" ytl="6" xbr="24" ybr="18"/>')),
    "label-studio": ("project.json", task(result(**PERCENT, rectanglelabels=["fût"]))),
    "label-studio min": (
        "project.json",
        json.dumps(
            [{"image": "s3://b/a.jpg?x=1", "tag": [PERCENT | {"rectanglelabels": ["fût"]}]}]
        ),
    ),
    "via": ("via.json", via((RECT, {"goods": "fût"}))),
    "via project": ("via.json", f'{{"_via_img_metadata": {via((RECT, {"is": {"fût": True}}))}}}'),
    "via csv": (
        "via.csv",
        "#filename,region_shape_attributes,region_attributes\n"
        f'a.jpg,"{VIA_CELL}","{{""is"":""fût""}}"\n',
    ),
    "csv": ("boxes.csv", TABLE),
    "csv retinanet": ("boxes.csv", "C:\\data\\A.JPG,8,6,24,18,fût\n"),
    "csv spreadsheet": (
        "boxes.CSV",
        "sep=;\nBoxes;;\n\nX Min;Y Min;X Max;Y Max;Label;Image_ID;\n8,0;6;24;18; fût ;a;\n;;;\n",
    ),
}


def dataset_of(root, file, content):
    photo(root / "a.jpg")
    write(root / file, content)
    return read_dataset(root)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("kind", FILES)
def test_each_format_gives_the_same_object(tmp_path, kind, encoding):
    file, content = FILES[kind]
    dataset = dataset_of(tmp_path, file, content.replace("\n", "\r\n").encode(encoding))
    assert (dataset.format, dataset.class_names) == (kind.split()[0], ("fût",))
    assert (list(dataset.images.file), dataset.objects.boxes.tolist()) == (["a.jpg"], [BOX])
    is_guess = encoding == "cp1252" and not content.isascii()
    assert (rules(dataset.findings), dataset.has_masks) == (["file-encoding"] * is_guess, False)
    if kind != "labelme":
        assert read_dataset(tmp_path / file).objects.boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("labelme", "a.json, shapes[0]"),
        ("cvat", "annotations.xml:3"),
        ("label-studio", "project.json, task 7, result[0]"),
        ("via", "via.json, a.jpg, regions[0]"),
        ("csv spreadsheet", "boxes.CSV:5"),
    ],
)
def test_objects_and_unreadable_records_have_their_place(tmp_path, kind, place):
    file, content = FILES[kind]
    assert str(dataset_of(tmp_path, file, content).locate_object(0)).endswith(place)
    broken = re.sub(r'"6"|(?<=[ ;])(6|12\.5)(?=[],;])', '"six"', content)
    dataset = dataset_of(tmp_path, file, broken)
    (finding,) = dataset.findings
    assert "'six'" in finding.message
    assert str(finding.location).endswith(place)
    assert dataset.images.damaged.all()


@pytest.mark.parametrize("kind", ["labelme", "cvat", "label-studio", "via"])
def test_a_truncated_file_is_reported_with_its_line(tmp_path, kind):
    file, content = FILES[kind]
    photo(tmp_path / "a.jpg")
    write(tmp_path / file, f"\n\n{content[:-3]}")
    (error,) = detsan.check(tmp_path).errors
    assert (error.rule, error.location.line) == ("annotation-syntax", 3 + content.count("\n"))


@pytest.mark.parametrize(
    ("file", "content", "box"),
    [
        ("a.json", labelme(shape("circle", [[20, 20], [23, 24]])), [15, 15, 25, 25]),
        (
            "a.xml",
            cvat('<box label="a" xtl="10" ytl="18" xbr="30" ybr="22" rotation="90"/>'),
            [18, 10, 22, 30],
        ),
        ("p.json", task(result(**PERCENT | {"x": 50}, rotation=90)), [20, 6, 32, 22]),
        ("p.json", task(result(x=50, y=50, radiusX=25, radiusY=25)), [16, 12, 48, 36]),
        (
            "v.json",
            via(
                ({"name": "ellipse", "cx": 20, "cy": 20, "rx": 9, "ry": 3, "theta": np.pi / 2}, {})
            ),
            [17, 11, 23, 29],
        ),
    ],
)
def test_round_and_rotated_shapes(tmp_path, file, content, box):
    dataset = dataset_of(tmp_path, file, content)
    assert dataset.objects.boxes[0] == pytest.approx(box)
    assert dataset.has_masks


def brush(mask):
    """One block for each pixel, which repeats its value for the four channels."""
    bits = f"{mask.size * 4:032b}{7:05b}" + f"{2:04b}" * 4
    bits += "".join(f"100{3:03b}{255 * int(value):08b}" for value in mask.ravel()) + "0" * 7
    return [int(bits[start : start + 8], 2) for start in range(0, len(bits) - 7, 8)]


def test_painted_masks(tmp_path):
    mask, png = np.zeros((HEIGHT, WIDTH), bool), io.BytesIO()
    mask[5:7, 10:13] = patch = np.array([[0, 1, 1], [1, 0, 0]], bool)
    Image.fromarray(patch).save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    files = {
        "a.json": labelme(shape("mask", [[10, 5], [12, 6]], mask=encoded)),
        "c.xml": cvat('<mask label="a" rle="1, 3, 2" left="10" top="5" width="3" height="2"/>'),
        "p.json": task(result(rle=brush(mask), brushlabels=["a"])),
    }
    for file, content in files.items():
        dataset = dataset_of(tmp_path / file[0], file, content)
        assert (load_masks(dataset, [0], mask.shape)[0] == mask).all()
        assert dataset.objects.boxes.tolist() == [[10, 5, 13, 7]]


def test_labelme_joins_groups_and_notes_what_is_no_object(tmp_path):
    parts = [shape("polygon", [[x, 2], [x + 5, 2], [x, 9]], group_id=0) for x in (2, 30)]
    others = [shape("rectangle", [[8, 6], [24, 18]]), shape("line", [[1, 1], [5, 5]])]
    photo(tmp_path / "b.jpg")
    dataset = dataset_of(tmp_path, "a.json", labelme(*parts, *others))
    assert dataset.objects.boxes.tolist() == [[2, 2, 35, 9], BOX]
    assert load_masks(dataset, [1], (HEIGHT, WIDTH)).sum() == 16 * 12
    assert rules(dataset.findings) == ["annotation-unread", "annotation-mixed"]
    assert [f.samples[0].file for f in errors_and_warnings(tmp_path)] == ["b.jpg"]


def test_cvat_subsets_are_splits_and_videos_are_refused(tmp_path):
    dataset = dataset_of(tmp_path, "c.xml", cvat('<tag label="a"/>', about='subset="Validation"'))
    assert (split_files(dataset), dataset.findings) == ({"val": ["a.jpg"]}, ())
    with pytest.raises(DetsanError, match="CVAT for video"):
        dataset_of(tmp_path, "c.xml", '<annotations><track id="0"/></annotations>')


def test_label_studio_reads_one_annotation_and_each_region_once(tmp_path):
    region = [result(**PERCENT, **more) | {"id": "r"} for more in ({}, {"labels": ["cat"]})]
    others = [{"ground_truth": True, "result": region}, {"was_cancelled": True, "result": []}]
    dataset = dataset_of(tmp_path, "p.json", task(others=others))
    assert (dataset.class_names, dataset.objects.boxes.tolist()) == (("cat",), [BOX])
    assert "only the ground truth" in dataset.findings[0].message


def test_a_skipped_task_is_not_background(tmp_path):
    content = task().replace('"result"', '"was_cancelled": true, "result"')
    assert dataset_of(tmp_path, "p.json", content).images.damaged.all()


@pytest.mark.parametrize(("name", "severity"), [("Class", "note"), ("goods", "warning")])
def test_via_says_which_attribute_is_the_class(tmp_path, name, severity):
    dataset = dataset_of(tmp_path, "v.json", via((RECT, {name: "cat", "quality": "good"})))
    assert (dataset.class_names, dataset.findings[0].severity) == (("cat",), severity)


def test_retinanet_keeps_its_class_ids_and_backgrounds(tmp_path):
    write(tmp_path / "classes.csv", "dog,0\ncat,1\n")
    dataset = dataset_of(tmp_path, "t.csv", "a.jpg,1,1,9,9,cat\na.jpg,2,2,9,9,cow\nb.jpg,,,,,\n")
    assert (dataset.class_names, dataset.objects.category_id.tolist()) == (("dog", "cat"), [1])
    assert dataset.images.damaged.tolist() == [False, False]
    assert [(f.rule, f.location.line) for f in dataset.findings] == [("label-out-of-range", 2)]


def test_tables_may_repeat_an_image_only_if_they_agree(tmp_path):
    write(tmp_path / "all.csv", TABLE)
    dataset = dataset_of(tmp_path, "train.csv", TABLE)
    assert (len(dataset.objects), split_files(dataset)) == (1, {"train": ["a.jpg"]})
    with pytest.raises(DetsanError, match="different objects"):
        dataset_of(tmp_path, "train.csv", TABLE.replace("24", "25"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "lists no images"),
        (TABLE.replace(",24,", ',"1,024",'), "decimals or thousands"),
        (TABLE.replace("fût", '"fût') + TABLE, "a quote is not closed"),
    ],
)
def test_a_bad_table_of_one_split_is_reported(tmp_path, content, message):
    write(tmp_path / "valid/_annotations.csv", content)
    write(tmp_path / "train/_annotations.csv", TABLE)
    assert message in read_dataset(tmp_path).findings[0].message


def test_an_export_is_preferred_and_the_rest_is_named(tmp_path):
    write_voc(tmp_path, "a", voc_object())
    write(tmp_path / "boxes.csv", TABLE)
    write(tmp_path / "fold1.txt", "a\n")
    write(tmp_path / "README.txt", "Some cats\n")
    write(tmp_path / "found.csv", TABLE.replace("width", "score"))
    dataset = read_dataset(tmp_path)
    assert dataset.format == "voc"
    assert [(f.severity, f.message) for f in dataset.findings] == [
        ("note", "passed over boxes.csv (CSV)"),
        ("note", "passed over fold1.txt (a list of images)"),
        ("note", "passed over found.csv (boxes with scores or in unknown columns)"),
    ]
    assert read_dataset(tmp_path, "csv").class_names == ("fût",)
