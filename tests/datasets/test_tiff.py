import tracemalloc

import numpy as np
import PIL
import pytest
import tifffile
from dataset_files import save
from packaging.version import Version
from PIL import Image

from detsan.datasets import PixelConversion, read_pixels
from detsan.datasets.formats.masks.id_maps import read_id_map
from detsan.datasets.images.failures import MachineError
from detsan.datasets.pixels import UnreadableImageError, parse_channels
from detsan.errors import DetsanError

# Every gray level, often enough that the percentiles are 0 and 255.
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
def test_a_chosen_channel_is_gray(tiff, values, options):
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


def stored_as(picture, orientation):
    """Undo an orientation, by TIFF 6.0's words for where row 0 and column 0 are."""
    picture = picture[::-1] if orientation in (3, 4, 7, 8) else picture
    picture = picture[:, ::-1] if orientation in (2, 3, 6, 7) else picture
    return picture.swapaxes(0, 1) if orientation >= 5 else picture


IS_OLD_PILLOW = Version(PIL.__version__) < Version("11.3")
BYTES = LEVELS.astype(np.uint8)
SMOOTH = np.asarray(Image.fromarray(RGB[:3, :4] * 2).resize((64, 48)))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (BYTES, {}),
        (BYTES, {"compression": "zlib"}),
        (BYTES, {"compression": "zstd"}),
        (BYTES, {"tile": (16, 16)}),
        (BYTES, {"rowsperstrip": 8}),
        (BYTES, {"photometric": "miniswhite"}),
        (BYTES, {"colormap": np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))}),
        (LEVELS > 99, {}),
        (COUNTS, {}),
        (COUNTS, {"byteorder": ">"}),
        (COUNTS, {"compression": "lzw", "tile": (16, 16)}),
        (COUNTS.astype(np.float32), {}),
        (COUNTS.astype(np.float64), {}),
        (RGB, {}),
        (RGB, {"compression": "lzw"}),
        (np.dstack([RGB, 0 * BYTES + 255]), {}),
        (np.dstack([COUNTS, OTHER, COUNTS]), {"photometric": "rgb"}),
        (SMOOTH, {"compression": "jpeg"}),
        pytest.param(
            SMOOTH,
            {"photometric": "ycbcr", "subsampling": (1, 1), "compression": "lzw"},
            marks=pytest.mark.xfail(IS_OLD_PILLOW, raises=MachineError, reason="it is refused"),
        ),
    ],
)
def test_every_orientation_is_applied(tiff, values, options):
    path = tiff(values, **options)
    pixels, is_lossy = read_pixels(path).astype(int), options.get("compression") == "jpeg"
    ids = read_id_map(path)
    for orientation in range(2, 9):
        tiff(stored_as(values, orientation), extratags=[(274, "H", 1, orientation)], **options)
        assert PixelConversion().header(path).stored_hw == (48, 64)
        assert np.abs(read_pixels(path) - pixels).max() <= 8 * is_lossy
        assert is_lossy or np.array_equal(read_id_map(path), ids)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"byteorder": ">"}])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_white_at_zero_inverts_an_image_but_not_a_mask(tiff, dtype, options):
    values = (BYTES if dtype == "u1" else COUNTS).astype(dtype)
    path = tiff(values, photometric="miniswhite", **options)
    assert (read_pixels(path) == 255 - LEVELS[..., None]).all()
    assert (read_id_map(path) == values).all()


def test_a_mask_of_booleans_keeps_its_foreground(tiff):
    assert (read_id_map(tiff(LEVELS > 200)) == (LEVELS > 200)).all()  # tifffile: white at zero


def test_a_palette_is_applied_whatever_the_compression(tiff):
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint16)
    for compression in (None, "zstd"):
        path = tiff(BYTES, colormap=257 * palette.T, compression=compression)
        assert (read_pixels(path) == palette[LEVELS]).all()
        assert (read_id_map(path) == LEVELS).all()


def no_data(text):
    return {"extratags": [(42113, "s", 0, text)]}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        ("f4", -9999, "-9999"),
        ("f4", np.nan, "nan"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", -99.9, "-99.9"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("i2", -32768, "-32768"),
        ("u2", 65535, "65535"),
        ("u2", 0, "0.0"),
    ],
)
def test_no_data_is_black_and_left_out_of_the_stretch(tiff, dtype, value, text, bands):
    values = np.vstack([np.full((8, 64), value, dtype), COUNTS.astype(dtype)])
    values = values if bands == 1 else np.dstack([values] * 3)
    photometric = "minisblack" if bands == 1 else "rgb"
    pixels = read_pixels(tiff(values, photometric=photometric, compression="lzw", **no_data(text)))
    assert (pixels[8:] == LEVELS[..., None]).all()
    assert not pixels[:8].any()


def test_no_data_in_other_files(tiff):
    assert not read_pixels(tiff(np.full((9, 9), -1.0), **no_data("-1"))).any()
    assert (read_pixels(tiff(BYTES, **no_data("255")))[..., 0] == BYTES).all()
    assert (read_pixels(tiff(COUNTS, **no_data("none")))[..., 0] == LEVELS).all()
    mask = tiff(np.array([[0, 3, -99]], "i2"), **no_data("-99"))
    assert read_id_map(mask).tolist() == [[0, 3, 0]]


@pytest.mark.parametrize("options", [no_data("200"), {"photometric": "miniswhite"}])
def test_old_runs_still_ignore_these_tags_and_say_so(tiff, options):
    old, path = PixelConversion(version=1), tiff(COUNTS, **options)
    assert (old.read(path) == LEVELS[..., None]).all()
    assert (old.with_channels(0).read(path) == LEVELS[..., None]).all()
    assert "older detsan" in old.unread(path)[0]
    assert old.unread(tiff(COUNTS)) == []


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_only_the_first_plane_of_a_stack_is_decoded(tiff, axes):
    stack = np.stack([np.stack([COUNTS, OTHER]), np.stack([OTHER, OTHER])])
    path = tiff(stack, ome=True, metadata={"axes": axes}, compression="zlib")
    with tifffile.TiffFile(path) as file:
        last = file.pages[-1].dataoffsets[0]
    with path.open("r+b") as file:
        file.seek(last)
        file.write(b"corrupt")
    assert (read_pixels(path) == np.dstack([LEVELS, LEVELS[::-1], 0 * LEVELS])).all()


def test_old_runs_keep_their_conversion(tiff, tmp_path):
    old, spoiled = PixelConversion("min-max"), np.array([[0, 1000, 51000]], np.uint16)
    assert old.read(save(tmp_path / "a.png", spoiled))[..., 0].tolist() == [[0, 5, 255]]
    path = tiff(np.dstack([COUNTS] * 3), photometric="rgb")
    assert (old.read(path) == COUNTS[..., None] >> 8).all()
    assert "older detsan" in old.unread(path)[0]


def test_a_large_image_is_not_copied_as_floats(monkeypatch):
    monkeypatch.setattr("detsan.datasets.images.arrays._BLOCK_PIXELS", 10_000)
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
