"""A failure of the machine is never a verdict on a file."""

import errno
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import tifffile
from dataset_files import ROW, errors_and_warnings, id_map, rules, save, write, write_masks
from PIL import Image, ImageFile

import detsan
from detsan.datasets import read_dataset, read_pixels
from detsan.datasets.check import filter_for_training
from detsan.datasets.images.failures import MachineError


def os_error(number):
    return OSError(number, os.strerror(number))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture(params=["images", "masks"])
def root(tmp_path, request):
    root = tmp_path / "data"
    if request.param == "masks":
        write_masks(root, a=id_map((1, 4, 4)), b=id_map((1, 20, 20)))
    for stem in "ab" * (request.param == "images"):
        save(root / f"images/{stem}.png", id_map((255, 4, 4 if stem == "a" else 20)))
        write(root / f"labels/{stem}.txt", ROW)
    return root


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "not enough memory"),
        (OSError("out of memory error when reading image file"), "not enough memory"),
        (OSError("decoder zip not available"), "codec is missing"),
        *(
            (os_error(number), os.strerror(number))
            for number in (errno.EMFILE, errno.EIO, errno.EACCES, errno.ESTALE)
        ),
    ],
)
def test_no_command_blames_the_file(root, tmp_path, monkeypatch, error, cause):
    commands = (
        lambda: detsan.check(root),
        lambda: detsan.fix(root, out=tmp_path / "fixed"),
        lambda: filter_for_training(read_dataset(root)),
    )
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", raising(error))
        for command in commands:
            with pytest.raises(MachineError, match=rf"a\.png on this machine: .*{cause}"):
                command()
    assert not (tmp_path / "fixed").exists()
    assert not errors_and_warnings(root)


def test_a_file_that_cannot_be_reached_is_not_missing(root, monkeypatch):
    dataset, real = read_dataset(root), os.stat
    fail = raising(os_error(errno.EIO))
    monkeypatch.setattr(
        os, "stat", lambda path, **more: (fail if "images" in str(path) else real)(path, **more)
    )
    with pytest.raises(MachineError, match=os.strerror(errno.EIO)):
        filter_for_training(dataset)


def test_no_thread_can_start(root, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", raising(RuntimeError("can't start new thread")))
    with pytest.raises(MachineError, match="another thread"):
        detsan.check(root)


def test_a_pillow_without_webp(tmp_path, monkeypatch):
    path = save(tmp_path / "a.webp", id_map((1, 4, 4)))
    monkeypatch.setattr("PIL.WebPImagePlugin.SUPPORTED", False)
    with (
        pytest.raises(MachineError, match="supports WebP"),
        pytest.warns(UserWarning, match="WEBP"),
    ):
        read_pixels(path)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "jp2", "bmp", "gif"])
def test_a_corrupt_file_is_still_at_fault(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    os.truncate(save(tmp_path / f"images/a.{suffix}", noise), 900)
    write(tmp_path / "labels/a.txt", ROW)
    assert rules(errors_and_warnings(tmp_path)) == ["image-unreadable"]


SHORT_OF_MEMORY = """
import resource, sys
sys.modules["imagecodecs"] = None
import tifffile
from PIL import Image
from detsan.datasets import read_pixels
Image.init()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in (10, 45, 60):
    resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, used + 2**28))
    for path in sys.argv[1:]:
        try:
            read_pixels(path)
        except Exception as error:
            print(type(error).__name__, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_real_decoders_without_memory_or_codecs(tmp_path):
    """Some decoders then give the message that they give for a corrupt file."""
    picture = Image.new("RGB", (3000, 3000))
    save(tmp_path / "a.jpg", picture, progressive=True, subsampling=0)
    save(tmp_path / "a.webp", picture, lossless=True, method=0)
    save(tmp_path / "a.tif", picture, compression="tiff_lzw", strip_size=2**30)
    tifffile.imwrite(tmp_path / "b.tif", np.zeros((9, 9)), compression="lzw")
    command = [sys.executable, "-c", SHORT_OF_MEMORY, *tmp_path.glob("?.*")]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["MachineError"] * 12, "\n".join(lines)
