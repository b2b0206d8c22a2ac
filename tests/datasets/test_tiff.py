import tracemalloc

import numpy as np
import pytest
import tifffile
from dataset_files import save
from PIL import Image

from detsan.datasets import PixelConversion, read_pixels
from detsan.datasets.masks.id_maps import read_id_map
from detsan.datasets.pixels import UnreadableImageError, parse_channels
from detsan.errors import DetsanError

# Every grey level, often enough that the percentiles are 0 and 255.
LEVELS = np.random.default_rng(0).permutation(48 * 64).reshape(48, 64) % 256
COUNTS = (200 + 10 * LEVELS).astype(np.uint16)
OTHER = COUNTS[::-1]
RGB = np.random.default_rng(1).integers(40, 90, (48, 64, 3), np.uint8)


@pytest.fixture
def tiff(tmp_path):
    def write(values, **options):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        return tmp_path / "a.tif"

    return write


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (COUNTS, {}),
        (COUNTS, {"byteorder": ">", "compression": "lzw"}),
        (COUNTS, {"byteorder": ">", "bigtiff": True, "tile": (16, 16)}),
        (COUNTS[None, :, :, None], {}),
        (COUNTS.astype(np.float64), {}),
        ((COUNTS / 65535).astype(np.float32), {}),
        (COUNTS.astype(np.int64) - 1000, {}),
        (COUNTS.astype(np.uint32) << 20, {}),
        (np.dstack([COUNTS] * 3), {"photometric": "rgb", "compression": "lzw"}),
        (np.stack([COUNTS] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.dstack([COUNTS] * 3 + [0 * COUNTS + 65535]), {"photometric": "rgb"}),
        (np.dstack([COUNTS, 0 * COUNTS + 65535]), {"extrasamples": ["unassalpha"]}),
    ],
)
def test_a_scene_reads_the_same_however_it_is_stored(tiff, values, options):
    path = tiff(values, **options)
    assert (read_pixels(path) == LEVELS[..., None]).all()
    assert PixelConversion().header(path).stored_hw == (48, 64)
    assert PixelConversion().unread(path) == []


def test_a_hot_pixel_changes_only_itself(tiff):
    spoiled = COUNTS.copy()
    spoiled[3, 7] = 65535
    assert np.argwhere(read_pixels(tiff(spoiled))[..., 0] != LEVELS).tolist() == [[3, 7]]


def test_one_small_object_on_a_flat_background_is_kept():
    values = np.full((100, 100), 300, np.uint16)
    values[5:7, 5:7] = 900
    assert (PixelConversion().convert(values)[..., 0] == 255 * (values == 900)).all()


def test_eight_bit_values_are_never_stretched(tiff):
    assert (read_pixels(tiff(RGB)) == RGB).all()
    assert (read_pixels(tiff(np.moveaxis(RGB, 2, 0), imagej=True)) == RGB).all()
    for image in (RGB, np.moveaxis(RGB, 2, 0), RGB / np.float32(255), Image.fromarray(RGB)):
        assert (PixelConversion().convert(image) == RGB).all()


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.stack([OTHER, COUNTS]), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (np.stack([OTHER, COUNTS]), {"ome": True, "metadata": {"axes": "CYX"}}),
        (np.stack([OTHER, COUNTS]), {"metadata": None}),
        (np.dstack([OTHER, COUNTS, OTHER, OTHER, OTHER]), {}),
    ],
)
def test_a_chosen_channel_is_grey(tiff, values, options):
    path, second = tiff(values, **options), PixelConversion(channels=(1,))
    assert (second.read(path) == LEVELS[..., None]).all()
    assert (second.convert(values) == LEVELS[..., None]).all()
    assert second.unread(path) == []
    with pytest.raises(DetsanError, match=r"channel 5 .* has \d channels"):
        second.with_channels(5).read(path)


def test_two_channels_are_red_and_green(tiff):
    pixels = read_pixels(tiff(np.stack([COUNTS, OTHER]), imagej=True))
    assert (pixels == np.dstack([LEVELS, LEVELS[::-1], 0 * LEVELS])).all()


def test_what_is_not_read_is_described(tiff):
    hyperstack = np.stack([np.stack([COUNTS] * 4), np.stack([OTHER] * 4)])
    path = tiff(hyperstack, imagej=True, metadata={"axes": "ZCYX"})
    assert (read_pixels(path) == LEVELS[..., None]).all()
    stack, channels = PixelConversion().unread(path)
    assert "2 planes" in stack
    assert "4 channels" in channels
    (channels,) = PixelConversion().unread(tiff(np.dstack([COUNTS] * 4), photometric="rgb"))
    assert "4 channels" in channels


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_is_applied_as_by_pillow(tiff, orientation):
    options = {"extratags": [(274, "H", 1, orientation)], "compression": "zlib"}
    upright = read_pixels(tiff(LEVELS.astype(np.uint8), **options))
    path = tiff(COUNTS.astype(np.float64), **options)
    assert np.array_equal(read_pixels(path), upright)
    assert PixelConversion().header(path).stored_hw == upright.shape[:2]


def test_old_runs_keep_their_conversion(tiff, tmp_path):
    old, spoiled = PixelConversion("min-max"), np.array([[0, 1000, 51000]], np.uint16)
    assert old.read(save(tmp_path / "a.png", spoiled))[..., 0].tolist() == [[0, 5, 255]]
    path = tiff(np.dstack([COUNTS] * 3), photometric="rgb")
    assert (old.read(path) == COUNTS[..., None] >> 8).all()
    assert "older detsan" in old.unread(path)[0]


def test_a_large_image_is_not_copied_as_floats(monkeypatch):
    monkeypatch.setattr("detsan.datasets.normalization._BLOCK_PIXELS", 10_000)
    values = np.tile(COUNTS, (20, 20))
    tracemalloc.start()
    PixelConversion().convert(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * values.size


def test_ids_keep_all_64_bits(tiff):
    assert (read_id_map(tiff(LEVELS.astype(np.int64) << 32)) == LEVELS << 32).all()


@pytest.mark.parametrize("length", [6, 100, 5000])
def test_a_truncated_file_is_unreadable(tiff, length):
    path = tiff(COUNTS.astype(np.float64))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UnreadableImageError):
        read_pixels(path)


def test_the_channels_option():
    assert [parse_channels(text) for text in (0, "2, 1", [2, 1, 0])] == [(0,), (2, 1), (2, 1, 0)]
    for wrong in ("", "red", -1, 1.5, "0,1,2,3"):
        with pytest.raises(DetsanError, match="counted from 0"):
            parse_channels(wrong)
