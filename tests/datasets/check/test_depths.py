import os

import pytest
from dataset_files import errors_and_warnings, rules, voc_object, write, write_voc

from detsan.datasets import read_dataset
from detsan.datasets.check import inspect
from detsan.datasets.check.duplicates import comparison


@pytest.fixture
def root(tmp_path):
    for stem in "abc":
        write_voc(tmp_path / "data", stem, voc_object())
    return tmp_path / "data"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def decoded(monkeypatch):
    """The images that are decoded from here on."""
    images, real = [], comparison.thumbnail
    monkeypatch.setattr(comparison, "thumbnail", lambda *args: images.append(args) or real(*args))
    return images


@pytest.mark.parametrize(
    ("depth", "found"),
    [
        ("decode", ["image-missing", "image-unreadable"]),
        ("headers", ["image-missing"]),
        ("none", []),
    ],
)
def test_what_each_depth_finds(root, depth, found):
    (root / "JPEGImages/a.jpg").unlink()
    os.truncate(root / "JPEGImages/b.jpg", 1500)
    assert rules(errors_and_warnings(root, depth)) == found


def test_progress_counts_every_image(root):
    calls = []
    inspect(read_dataset(root), progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 3), (2, 3), (3, 3)]


def test_only_changed_files_are_decoded_again(root, cache, decoded):
    before = sorted(root.rglob("*"))
    assert not errors_and_warnings(root)
    image = root / "JPEGImages/b.jpg"
    status = image.stat()
    write(image, image.read_bytes()[:1500].ljust(status.st_size, b"\xff"))
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rules(errors_and_warnings(root)) == ["image-unreadable"]
    assert len(decoded) == 3 + 1
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-9] + bytes(9)])
def test_a_corrupt_cache_is_rebuilt(root, cache, decoded, corrupt):
    errors_and_warnings(root)
    (file,) = cache.glob("detsan/*/*")
    write(file, corrupt(file.read_bytes()))
    assert not errors_and_warnings(root) + errors_and_warnings(root)
    assert len(decoded) == 3 + 3


def test_a_cache_that_cannot_be_written(root, cache):
    write(cache, "a file, where a folder is needed")
    assert not errors_and_warnings(root)


def test_no_cache_is_kept_inside_the_dataset(root, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / ".cache"))
    assert not errors_and_warnings(root)
    assert not (root / ".cache").exists()
