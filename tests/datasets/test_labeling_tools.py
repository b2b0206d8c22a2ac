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


@pytest.mark.parametrize("seed", range(20))
def test_masks_by_rows_are_clipped_and_joined(tmp_path, seed):
    rng, canvas, masks = np.random.default_rng(seed), np.zeros((200, 200), bool), []
    for left, top, width, height in rng.integers((-9, -9, 1, 1), 60, (3, 4)):
        patch = rng.random((height, width)) < rng.choice([0, 0.5, 0.95, 1])
        canvas[top + 9 :, left + 9 :][:height, :width] |= patch
        runs = np.diff(np.flatnonzero(np.diff(np.r_[0, patch.ravel(), 2])), prepend=0)
        box = f'left="{left}" top="{top}" width="{width}" height="{height}"'
        masks.append(f'<mask label="a" group_id="1" {box} rle="{",".join(map(str, runs))}"/>')
    (mask,) = load_masks(dataset_of(tmp_path, "c.xml", cvat(*masks)), [0], (HEIGHT, WIDTH))
    assert (mask == canvas[9:, 9:][:HEIGHT, :WIDTH]).all()


def cvat_project(root, names, subsets, suffix=""):
    """Write an export in which each box has its subset as its class."""
    images = ""
    for subset in subsets:
        for name in names:
            box = f'<box label="{subset}" xtl="8" ytl="6" xbr="24" ybr="18"/>'
            images += f'<image name="{name}" subset="{subset}">{box}</image>'
            if suffix is not None:
                photo(root / "images" / subset / f"{name}{suffix}")
    write(root / "annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")


@pytest.mark.parametrize("subsets", [("Train", "Validation"), ("default", "default_1")])
@pytest.mark.parametrize(
    ("name", "suffix"),
    [("a.jpg", ""), ("day/a.jpg", ""), ("frame_000000", ".PNG"), ("a.jpg", None)],
)
def test_cvat_subsets_may_repeat_a_name(tmp_path, subsets, name, suffix):
    cvat_project(tmp_path, [name], subsets, suffix)
    dataset = read_dataset(tmp_path)
    files = [dataset.images.file[row].removeprefix("images/") for row in dataset.objects.image]
    labels = [dataset.class_names[label] for label in dataset.objects.label]
    assert dict(zip(labels, files, strict=True)) == {
        s: f"{s}/{name}{suffix or ''}" for s in subsets
    }
    assert dataset.findings == ()


def test_an_image_of_another_subset_does_not_replace_a_missing_one(tmp_path):
    cvat_project(tmp_path, ["a.jpg", "b.jpg"], ["day", "night"])
    (tmp_path / "images/night/b.jpg").unlink()
    (missing,) = detsan.check(tmp_path, select=["image-missing"]).findings
    assert missing.samples[0].file == "images/night/b.jpg"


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


def minimal(**tools):
    return {"id": 1, "image": "a.jpg", "annotation_id": 1, **tools}


def objects_of(dataset):
    rows = zip(dataset.objects.image, dataset.objects.label, strict=True)
    return sorted((dataset.images.file[image], dataset.class_names[label]) for image, label in rows)


CAT, DOG = ({**PERCENT, "labels": [name]} for name in ("cat", "dog"))


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        ([minimal(box=[PERCENT], label=[CAT], stars=[PERCENT | {"rating": 3}])], ["cat"]),
        ([minimal(label=[CAT, DOG], box=[PERCENT, PERCENT])], ["cat", "dog"]),
        ([minimal(box=[PERCENT | {"x": 50}, PERCENT], label=[CAT])], ["cat", "object"]),
        ([minimal(**{n: [PERCENT | {"rectanglelabels": [n]}] for n in "ab"})], ["a", "b"]),
        ([minimal(label=[CAT], updated_at="1"), minimal(label=[DOG], updated_at="2")], ["dog"]),
    ],
)
def test_json_min_lists_a_region_under_each_tool(tmp_path, entries, names):
    dataset = dataset_of(tmp_path, "min.json", json.dumps(entries))
    assert objects_of(dataset) == [("a.jpg", name) for name in names]


def test_json_min_that_starts_with_a_long_brush(tmp_path):
    stroke = {"format": "rle", "rle": brush(np.ones((HEIGHT, WIDTH)))}
    entry = {"image": "a.jpg", "brush": [stroke], "label": [stroke | {"labels": ["cat"]}]}
    dataset = dataset_of(tmp_path, "min.json", json.dumps([entry], indent=8))
    assert objects_of(dataset) == [("a.jpg", "cat")]


def test_choices_are_the_class_of_a_region_with_no_label(tmp_path):
    region = [result(**PERCENT, **more) | {"id": "r"} for more in ({}, {"choices": ["cat"]})]
    dataset = dataset_of(tmp_path, "p.json", task(*region))
    assert (dataset.class_names, dataset.findings[0].severity) == (("cat",), "warning")


def task_of_two(root, data, *places):
    photo(root / "b.jpg")
    results = [result(**value) | place for value, place in zip((CAT, DOG), places, strict=False)]
    entry = {"data": data, "annotations": [{"completed_by": 1, "result": results}]}
    return dataset_of(root, "p.json", json.dumps([entry]))


@pytest.mark.parametrize(
    ("data", "places"),
    [
        ({"img_1": "a.jpg", "img_2": "b.jpg"}, [{"to_name": "img-2"}, {"to_name": "img-1"}]),
        ({"pages": ["a.jpg", "b.jpg"]}, [{"to_name": "x", "item_index": n} for n in (1, 0)]),
    ],
)
def test_each_region_is_on_its_own_image_of_a_task(tmp_path, data, places):
    assert objects_of(task_of_two(tmp_path, data, *places)) == [("a.jpg", "dog"), ("b.jpg", "cat")]


def test_an_image_that_is_only_shown_is_not_background(tmp_path):
    dataset = task_of_two(tmp_path, {"preview": "b.jpg", "image": "a.jpg"}, {"to_name": "img"})
    assert list(dataset.images.file) == ["a.jpg"]


def test_regions_on_images_that_cannot_be_told_apart_are_refused(tmp_path):
    with pytest.raises(DetsanError, match=r"several images \(one, two\)"):
        task_of_two(tmp_path, {"one": "a.jpg", "two": "b.jpg"}, {"to_name": "left"})


def table(titles, *cells):
    rows = (f"a.jpg,1,{n},20,20,{cell}\n" for n, cell in enumerate(cells))
    return f"filename,xmin,ymin,xmax,ymax,{titles}\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("content", "classes", "is_guess"),
    [
        (table("species", "cat", "dog"), ("cat", "dog"), False),
        (table("Tierart", "cat", "dog"), ("cat", "dog"), True),
        (table("id,Klasse,camera,blur", "1,3,x,0.5", "2,4,x,0.25"), ("3", "4"), True),
        (table("area,occluded,,mask", "380,0,1,a.png", "361,1,2,b.png"), ("object",), False),
        (table("class,Tierart", "pet,cat", "pet,dog"), ("pet",), False),
    ],
)
def test_the_class_column_may_have_any_title(tmp_path, content, classes, is_guess):
    dataset = dataset_of(tmp_path, "t.csv", content)
    assert dataset.class_names == classes
    assert [finding.severity for finding in dataset.findings] == ["warning"] * is_guess


def test_a_table_with_two_possible_class_columns_is_refused(tmp_path):
    with pytest.raises(DetsanError, match="'Tierart' or 'Farbe'"):
        dataset_of(tmp_path, "t.csv", table("Tierart,Farbe", "cat,red", "dog,blue"))


def test_the_split_column_may_have_any_title_and_names_may_repeat(tmp_path):
    photo(tmp_path / "train/a.jpg")
    photo(tmp_path / "valid/a.jpg")
    write(tmp_path / "boxes.csv", table("class,usage", "cat,Training", "dog,val"))
    dataset = read_dataset(tmp_path)
    assert split_files(dataset) == {"train": ["train/a.jpg"], "val": ["valid/a.jpg"]}
    assert objects_of(dataset) == [("train/a.jpg", "cat"), ("valid/a.jpg", "dog")]


@pytest.mark.parametrize(
    ("rows", "right"),
    [
        ("a.jpg;10,5;1;1.200;20;cat", None),
        ("a.jpg;10;1;1.200;20;cat", None),
        ("a.jpg;0.5;1;1.200;20;cat", 1.2),
        ("a.jpg;1.000;1.000;1.200;20.000;cat", 1.2),
        ("a.jpg,1,1,1.200,20,cat", 1.2),
    ],
)
def test_a_point_that_may_mark_thousands_is_reported(tmp_path, rows, right):
    dataset = dataset_of(tmp_path, "t.csv", rows)
    assert dataset.objects.boxes[:, 2].tolist() == ([right] if right else [])
    assert ["decimals or thousands" in f.message for f in dataset.findings] == [True] * (not right)


def test_class_ids_may_be_written_as_floats(tmp_path):
    write(tmp_path / "classes.csv", "dog,0.0\ncat,1.00E+00\n")
    dataset = dataset_of(tmp_path, "t.csv", "a.jpg,1,1,9,9,1.0\n")
    assert (dataset.category_ids, objects_of(dataset)) == ((0, 1), [("a.jpg", "cat")])


def test_rows_of_an_unknown_split_are_not_lost_in_silence(tmp_path):
    dataset = dataset_of(tmp_path, "t.csv", table("class,split", "cat,trian", "dog,train"))
    unknown, twice = dataset.findings
    assert ("'trian'" in unknown.message, unknown.location.line) == (True, 2)
    assert "annotated twice" in twice.message


@pytest.mark.parametrize("name", ["cat.", "cat\0", "cat\u200b"])
def test_a_stray_character_in_a_class_name_is_reported(tmp_path, name):
    boxes = [shape("rectangle", [[n, 1], [30, 30]], label) for n, label in ((1, "cat"), (20, name))]
    dataset_of(tmp_path, "a.json", labelme(*boxes))
    assert rules(errors_and_warnings(tmp_path)) == ["class-name-variant"]


def test_an_unknown_shape_of_via_is_an_error(tmp_path):
    dataset = dataset_of(tmp_path, "v.json", via((RECT | {"name": "rect."}, {})))
    assert rules(dataset.findings) == ["annotation-syntax"]


def test_an_empty_list_of_a_split_is_reported(tmp_path):
    write(tmp_path / "val.txt", "")
    assert "val.txt lists no images" in dataset_of(tmp_path, "t.csv", TABLE).findings[0].message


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
        ("note", "did not read boxes.csv (CSV)"),
        ("note", "did not read fold1.txt (a list of images)"),
        ("note", "did not read found.csv (boxes with scores or in unknown columns)"),
    ]
    assert read_dataset(tmp_path, "csv").class_names == ("fût",)


@pytest.mark.parametrize(("used", "classes"), [("cat", 3), ("Total", 4)])
def test_a_row_of_sums_is_no_class(tmp_path, used, classes):
    write(tmp_path / "classes.csv", "cat,0\ndog,1\nbird,2\nTotal,3\n")
    write(tmp_path / "boxes.csv", f"a.jpg,2,2,11,11,{used}\n")
    assert len(read_dataset(tmp_path).class_names) == classes


@pytest.mark.parametrize(
    ("names", "objects", "rule"),
    [(["cat", "cat"], 3, "annotation-missing"), (["cat", "dog"], 2, "annotation-syntax")],
)
def test_a_via_region_with_no_class_gets_the_only_one(tmp_path, names, objects, rule):
    regions = [(RECT, {"pet": name}) for name in [*names, ""]]
    dataset = dataset_of(tmp_path, "v.json", via(*regions))
    assert (len(dataset.objects), set(dataset.class_names)) == (objects, set(names))
    assert [finding.rule for finding in dataset.findings] == [rule]


@pytest.mark.parametrize(
    "attributes",
    [
        [{"cat": "yes", "dog": ""}, {"dog": "dog"}],
        [{"name": name, "type": "unknown"} for name in ("cat", "dog")],
    ],
)
def test_via_classes_as_attributes_or_beside_an_unused_one(tmp_path, attributes):
    dataset = dataset_of(tmp_path, "v.json", via(*((RECT, each) for each in attributes)))
    assert (dataset.class_names, dataset.findings) == (("cat", "dog"), ())
