"""Color files with 16 bits per channel, of which Pillow keeps only the top 8."""

import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from dataset_files import ROW, errors_and_warnings, rules, write
from PIL import ExifTags, Image

from detsan.datasets import PixelConversion, read_pixels
from detsan.datasets.formats.editing.image_files import resized_mask, without_orientation
from detsan.datasets.formats.masks.id_maps import name_value, read_id_map, thresholded
from detsan.datasets.images.failures import MachineError

# Every level in each channel, often enough that the percentiles are 0 and 255.
LEVELS = np.random.default_rng(0).permuted(np.tile(np.arange(24 * 64) % 256, (3, 1)), axis=1)
LEVELS = LEVELS.T.reshape(24, 64, 3)
COUNTS = (100 + 3 * LEVELS).astype(np.uint16)
OPAQUE = np.full((24, 64), 65535, np.uint16)
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]


def png(values):
    return imagecodecs.png_encode(np.ascontiguousarray(values))


def with_chunk(file, kind, data):
    """Add a chunk after the header."""
    return file[:33] + chunk(kind, data) + file[33:]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def interlaced_png(values):
    passes = (values[y::rows, x::columns] for y, x, rows, columns in [*ADAM7, (1, 0, 2, 1)])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for part in passes for row in part)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 1))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def ppm(values, highest=65535):
    header = b"P6\n# a comment\n%d %d\n%d\n" % (*values.shape[1::-1], highest)
    return header + values.astype(">u2").tobytes()


def plain_ppm(values):
    return b"P3 %d %d 1023 " % values.shape[1::-1] + " ".join(map(str, values.ravel())).encode()


ENCODERS = {
    "png": png,
    "alpha": lambda values: png(np.dstack([values, OPAQUE])),
    "interlaced": interlaced_png,
    "ppm": ppm,
    "10-bit ppm": lambda values: ppm(values, 1023),
    "plain ppm": plain_ppm,
    "jp2": lambda values: imagecodecs.jpeg2k_encode(np.ascontiguousarray(values)),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_every_bit_is_read(tmp_path, kind):
    path, conversion = write(tmp_path / "a", ENCODERS[kind](COUNTS)), PixelConversion()
    assert (read_pixels(path) == LEVELS).all()
    assert (conversion.with_channels(2).read(path) == LEVELS[..., 2:]).all()
    assert conversion.header(path).is_deep
    assert conversion.unread(path) == []


def test_gray_with_alpha(tmp_path):
    path = write(tmp_path / "a.png", png(np.dstack([COUNTS[..., 0], OPAQUE])))
    assert (read_pixels(path) == LEVELS[..., :1]).all()
    assert (read_id_map(path) == COUNTS[..., 0]).all()


@pytest.mark.parametrize("kind", ["png", "ppm", "jp2"])
def test_a_truncated_file_is_unreadable(tmp_path, kind):
    write(tmp_path / "images/a.png", ENCODERS[kind](COUNTS)[:-900])
    write(tmp_path / "labels/a.txt", ROW)
    assert rules(errors_and_warnings(tmp_path)) == ["image-unreadable"]


def test_only_jpeg_2000_needs_another_package(tmp_path, monkeypatch):
    paths = [write(tmp_path / kind, ENCODERS[kind](COUNTS)) for kind in ("png", "ppm", "jp2")]
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert all((read_pixels(path) == LEVELS).all() for path in paths[:2])
    with pytest.raises(MachineError, match="pip install imagecodecs"):
        read_pixels(paths[2])


def test_a_dark_copy_is_a_leak(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"images/{split}/{split}.png", png(COUNTS // 4))
        write(tmp_path / f"labels/{split}/{split}.txt", ROW)
    assert rules(errors_and_warnings(tmp_path)) == ["split-leak"]


def test_the_exif_orientation_is_applied_and_fixed_in_full_depth(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = write(tmp_path / "a.png", with_chunk(png(np.rot90(COUNTS)), b"eXIf", exif.tobytes()[6:]))
    assert (read_pixels(path) == LEVELS).all()
    assert (PixelConversion().read(path, declared_hw=(64, 24)) == np.rot90(LEVELS)).all()
    assert (imagecodecs.png_decode(without_orientation(path, (24, 64))) == COUNTS).all()


@pytest.mark.parametrize("old", [PixelConversion(version=1), PixelConversion("min-max")])
def test_old_runs_still_read_the_top_bits_and_say_so(tmp_path, old):
    path = write(tmp_path / "a.png", png(COUNTS))
    assert (old.read(path) == COUNTS >> 8).all()
    assert "only the top 8 bits" in old.unread(path)[0]


@pytest.mark.parametrize("kind", [*ENCODERS, "tiff"])
def test_a_mask_keeps_its_low_bits_also_when_resized(tmp_path, kind):
    colors, path = np.zeros((24, 64, 3), np.uint16), tmp_path / "mask"
    colors[2:6, 2:6], colors[8:12, 2:6], colors[14:18, 2:6] = (1, 0, 0), (1, 0, 300), (257, 0, 0)
    if kind == "tiff":
        tifffile.imwrite(path, colors, photometric="rgb")
    else:
        write(path, ENCODERS[kind](colors))
    ids = read_id_map(path)
    names = [name_value(int(value)) for value in ids[[0, 2, 8, 14], 2]]
    assert names == ["0", "#000100000000", "#00010000012c", "#010000"]
    assert thresholded(ids)[[0, 2, 8, 14], 2].tolist() == [False, False, True, True]
    assert (read_id_map(write(path, resized_mask(path, 12, 32))) == ids[::2, ::2]).all()
