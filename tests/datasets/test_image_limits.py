"""Small image files that ask for much memory."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import tifffile
from dataset_files import errors_and_warnings, photo, save, write
from PIL import Image

from detsan.datasets import limits, read_dataset, read_pixels
from detsan.datasets.formats.masks import id_maps
from detsan.datasets.formats.masks.id_maps import read_id_map
from detsan.datasets.pixels import UnreadableImageError

SIDE = 30_000


def encoded(format, mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, (17, 17)).save(buffer, format, **options)
    return buffer.getvalue()


def png(bits):
    header = b"IHDR" + struct.pack(">IIBBBBB", SIDE, SIDE, bits, 2, 0, 0, 0)
    file = encoded("PNG")
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def resized(file, order):
    return file.replace(struct.pack(f"{order}HH", 17, 17), struct.pack(f"{order}HH", SIDE, SIDE))


def tiff(dtype="u1", shape=(16, 16), tags=(), **options):
    buffer = io.BytesIO()
    options = {"compression": "zlib", "metadata": None, "photometric": "minisblack"} | options
    tifffile.imwrite(buffer, np.zeros(shape, dtype), **options)
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        for name, value in dict(tags).items():
            file.pages[0].tags[name].overwrite(value, dtype="I")
    return buffer.getvalue()


def ome(planes, count):
    return (
        '<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="16" '
        f'SizeY="16" SizeZ="1" SizeC="1" SizeT="{planes}"><TiffData PlaneCount="{count}"/>'
        "</Pixels></Image></OME>"
    )


LARGE = dict.fromkeys(["ImageWidth", "ImageLength", "RowsPerStrip"], SIDE)
BANDS = dict.fromkeys(LARGE, 2000) | {"SamplesPerPixel": 5000}
TILES = dict.fromkeys(["TileWidth", "TileLength"], 32_768)
FILES = {
    "png": png(8),
    "16-bit png": png(16),
    "progressive jpeg": resized(encoded("JPEG", progressive=True), ">"),
    "gif": resized(encoded("GIF", "P"), "<"),
    "ppm": b"P6 30000 30000 65535 " + bytes(99),
    "one long row": b"P4 200000000 1 " + bytes(99),
    "tiff": tiff(tags=LARGE),
    "float tiff": tiff("f8", tags=LARGE),
    "bands": tiff("u2", (16, 16, 2), BANDS, planarconfig="contig"),
    "tiles": tiff(tags=TILES, tile=(16, 16)),
    "float tiles": tiff("f8", tags=TILES, tile=(16, 16)),
    "declared planes": tiff(description=ome(10**9, 1)),
    "declared pages": tiff(description=ome(1, 10**9)),
}


@pytest.mark.parametrize("read", [read_pixels, read_id_map])
@pytest.mark.parametrize("kind", FILES)
def test_a_header_that_asks_for_gigabytes_is_refused(tmp_path, kind, read):
    with pytest.raises(UnreadableImageError, match="exceeds the limit of"):
        read(write(tmp_path / "a", FILES[kind]))


def test_the_best_compression_of_png_is_within_the_limits():
    limits.require_decodable(2**30, 2**30 // 8 // 1032)
    with pytest.raises(ValueError, match="limit of 4,096 MiB"):
        limits.require_decodable(2**32 + 1, 2**32)


def test_too_many_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAGES", 5)
    assert read_pixels(write(tmp_path / "a", tiff(shape=(5, 32, 32)))).shape == (32, 32, 3)
    with pytest.raises(UnreadableImageError, match="limit of 5 pages"):
        read_pixels(write(tmp_path / "a", tiff(shape=(6, 32, 32))))


@pytest.mark.parametrize("metadata", [None, {}])
def test_too_many_pages_that_are_not_one_stack(tmp_path, monkeypatch, metadata):
    monkeypatch.setattr(limits, "MAX_LOOSE_PAGES", 5)
    path = write(tmp_path / "a", tiff(shape=(9, 32, 32), metadata=metadata))
    assert read_pixels(path).shape == (32, 32, 3)
    with tifffile.TiffWriter(path) as file:
        for side in range(20, 29):
            file.write(np.zeros((side, side), np.uint8), metadata=metadata)
    with pytest.raises(UnreadableImageError, match="limit of 5 pages that are not one stack"):
        read_pixels(path)


@pytest.mark.parametrize(
    ("limit", "reading", "ids"),
    [
        ("MAX_OBJECTS", "instances", np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)),
        ("MAX_OBJECTS", "components", np.tile(np.uint8([[1, 0], [0, 0]]), (24, 32))),
        ("MAX_RUNS", "instances", np.tile(np.uint8([[1], [0]]), (24, 64))),
    ],
)
def test_a_mask_with_too_much_in_it(tmp_path, monkeypatch, limit, reading, ids):
    monkeypatch.setattr(id_maps, limit, 700)
    photo(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", ids)
    (finding,) = read_dataset(tmp_path, masks=reading).findings
    assert "exceeds the limit of 700" in finding.message


def test_a_large_mask_is_searched_in_blocks(monkeypatch):
    ids = np.zeros((1000, 1000), np.uint8)
    ids[5], ids[100:900, 400:600] = 1, 2
    monkeypatch.setattr(id_maps, "_PIXELS_AT_ONCE", 10_000)
    tracemalloc.start()
    boxes = id_maps.Regions.of(ids).boxes_xyxy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert boxes.tolist() == [[0, 5, 1000, 6], [400, 100, 600, 900]]
    assert peak < ids.size / 2


def test_a_mask_with_many_objects(tmp_path):
    photo(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", np.arange(48 * 64, dtype=np.uint16).reshape(48, 64))
    assert [finding.rule for finding in errors_and_warnings(tmp_path)] == ["image-crowded"]
