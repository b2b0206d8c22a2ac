import numpy as np
from dataset_files import id_map, photo, save, write, write_masks
from PIL import Image

SQUARES = id_map((1, 4, 4), (7, 30, 20))


def test_an_image_and_its_mask_are_left_out_if_either_is_unreadable(source, repaired):
    write_masks(source, a=SQUARES, b=SQUARES, c=SQUARES, d=SQUARES)
    write(source / "images/a.jpg", b"")
    write(source / "masks/b.png", b"")
    (source / "images/c.jpg").unlink()
    copy = repaired(source)
    assert sorted(copy.files) == ["images/d.jpg", "masks/d.png"]
    assert copy.left == []


def test_an_empty_mask_is_removed_and_its_image_too_if_it_has_no_other_mask(source, repaired):
    masks = {"a": [id_map((255, 4, 4)), id_map()], "b": [id_map(), id_map()]}
    for stem, planes in masks.items():
        photo(source / stem / "images" / f"{stem}.png")
        for number, plane in enumerate(planes):
            save(source / stem / "masks" / f"{number}.png", plane)
    assert sorted(repaired(source).files) == ["a/images/a.png", "a/masks/0.png"]


def test_a_small_mask_is_enlarged_by_an_unsafe_fix_with_its_ids_kept(source, repaired):
    write_masks(source, a=SQUARES[::2, ::2], b=SQUARES)
    assert repaired(source).left == ["mask-size-mismatch"]
    with Image.open(repaired(source, unsafe_fixes=True).root / "masks/a.png") as mask:
        assert np.array_equal(mask, SQUARES)
