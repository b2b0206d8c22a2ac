"""Nothing unrelated from outside gets into the copy, and a dataset of links is copied whole."""

import hashlib
import json

import pytest
from dataset_files import (
    ROW,
    annotation,
    coco_document,
    photo,
    voc_object,
    write,
    write_voc,
    write_yolo,
)

import detsan

SECRET = b"made-up-key-123"
CONFIG = "train: images/train\nval: images/val\nnames: [cat]\n"


@pytest.fixture
def home(tmp_path):
    for file in (".config/token", "notes.txt", "keys.json"):
        write(tmp_path / "home" / file, SECRET)
    photo(tmp_path / "home/pictures/holiday.jpg")
    return tmp_path / "home"


@pytest.fixture
def fixed(tmp_path):
    def fix(source, **options):
        """Return the copy's files, and what is said to be left out."""
        repair = detsan.fix(source, out=tmp_path / "copy", **options)
        files = sorted(path for path in (tmp_path / "copy").rglob("*") if path.is_file())
        assert not any(SECRET in path.read_bytes() or path.is_symlink() for path in files)
        names = {path.relative_to(tmp_path / "copy").as_posix() for path in files}
        left_out = [c.location.file for c in repair.changes if c.rule == "outside-dataset"]
        return names - {"detsan-changes.json"}, left_out

    return fix


def write_cats(root, config=CONFIG):
    write_yolo(root, {"train/a": ROW, "train/b": "0 0,5 0,5 0,2 0,2", "val/c": ROW}, config)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("scratch", "."),
        ("test", "."),
        ("images/more", "pictures"),
        ("token", ".config/token"),
        ("README.md", ".config/token"),
        ("classes.txt", ".config/token"),
        ("labels/train/notes.txt", "notes.txt"),
        ("images/train/z.jpg", ".config/token"),
    ],
)
def test_a_link_to_something_unrelated_is_left_out(source, home, fixed, contents, link, target):
    write_cats(source)
    own = set(contents(source))
    (source / link).symlink_to(home / target)
    assert fixed(source) == (own, [link])


def test_an_image_whose_labels_are_left_out_does_not_become_background(source, home, tmp_path):
    write_cats(source)
    photo(source / "images/train/z.jpg")
    (source / "labels/train/z.txt").symlink_to(home / "notes.txt")
    repair = detsan.fix(source, out=tmp_path / "copy")
    assert [error.samples[0].file for error in repair.errors] == ["images/train/z.jpg"]
    assert SECRET not in (tmp_path / "copy/labels/train/z.txt").read_bytes()


@pytest.mark.parametrize("setting", ["names: {}", "names: [cat]\ntest: {}"])
@pytest.mark.parametrize("to", [None, "coco"])
def test_a_config_cannot_name_just_any_file(source, home, fixed, setting, to):
    secret = home / ".config/token"
    write_cats(source, "train: images/train\n" + setting.format(secret))
    assert fixed(source / "data.yaml", to=to)[1] == [str(secret)]


def test_a_config_cannot_claim_a_whole_folder(source, home, fixed):
    write(home / "pictures/holiday.txt", ROW)
    write(home / "pictures/passwords.txt", SECRET + b" 1 2 3 4")
    config = write(source / "data.yaml", f"path: {home}\ntrain: pictures\nnames: [cat]\n")
    files = {"data.yaml", "pictures/holiday.jpg", "pictures/holiday.txt"}
    assert fixed(config) == (files, ["pictures/passwords.txt"])


@pytest.mark.parametrize("options", [{}, {"select": ["box"]}, {"select": ["box"], "to": "yolo"}])
@pytest.mark.parametrize("written", ["../home/.config/token", "{}/.config/token"])
def test_a_file_name_that_is_no_image_is_not_copied(source, home, fixed, written, options):
    photo(source / "a.jpg")
    files = ["a.jpg", written.format(home)]
    document = coco_document([annotation(), annotation(image_id=2)], files)
    write(source / "train.json", json.dumps(document))
    assert fixed(source, **options)[1] == [str(home / ".config/token")]


def test_a_table_cannot_name_just_any_file(source, home, fixed):
    photo(source / "a.jpg")
    (source / "b.jpg").symlink_to(home / "notes.txt")
    write(source / "train.csv", "a.jpg,8,6,24,18,cat\nb.jpg,8,6,24,18,cat\n")
    assert fixed(source, to="coco", select=["box"])[0] == {
        "annotations/instances_train.json",
        "images/train/a.jpg",
    }


def test_linked_folders_are_copied_without_their_strays(source, tmp_path, fixed, contents):
    store = tmp_path / "store"
    write_yolo(store, {"train/a": ROW, "val/b": "", "test/c": ROW}, CONFIG)
    own = set(contents(store))
    write(store / "images/train/.env", SECRET)
    write(store / "labels/private/key.txt", SECRET)
    source.mkdir()
    for name in ("images", "labels", "data.yaml"):
        (source / name).symlink_to(store / name)
    assert fixed(source) == (own, ["images/train/.env", "labels/private"])


@pytest.mark.parametrize("layout", ["blobs/{0}{1}", "cache/files/md5/{0}/{1}"], ids=["hub", "dvc"])
@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_a_dataset_of_links_into_a_cache_is_whole(source, home, fixed, contents, layout, format):
    write_cats(source) if format == "yolo" else write_voc(source, "a", voc_object())
    write(source / "README.md", "Cats")
    write(source / "docs/sites.csv", "site,year\n")
    own = contents(source)
    for file, content in own.items():
        digest = hashlib.md5(content).hexdigest()
        (source / file).unlink()
        (source / file).symlink_to(write(home / layout.format(digest[:2], digest[2:]), content))
    (source / "token").symlink_to(home / ".config/token")
    assert fixed(source) == (set(own), ["token"])
