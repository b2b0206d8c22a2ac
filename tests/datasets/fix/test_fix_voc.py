import numpy as np
import pytest
from dataset_files import photo, real_data, voc_object, voc_text, write, write_voc
from PIL import ExifTags, Image

import detsan

FILE = "Annotations/a.xml"
FLAT = voc_object((10, 10, 10, 30))


def test_comments_attributes_and_parts_are_kept(source, repaired):
    part = "<part><name>ear</name><bndbox><xmax>99</xmax></bndbox></part>"
    comment = "<!-- <object> -->"
    extra = f"{part}<own by='a > b'/>"
    write_voc(source, "a", comment, FLAT, voc_object((40, 10, "\n 70\n", 30), extra=extra))
    clipped = voc_object((40, 10, "\n 64\n", 30), extra=extra)
    assert repaired(source).text(FILE) == voc_text(comment, clipped)


def test_an_emptied_image_is_removed_with_its_list_entries_and_masks(source, repaired):
    write_voc(source, "a", FLAT)
    write_voc(source, "ab", voc_object())
    write(source / "ImageSets/Main/train.txt", "a\nab\nnever\n")
    write(source / "ImageSets/Main/cat_train.txt", "a  1\nab -1\n")
    photo(source / "SegmentationObject/a.png")
    copy = repaired(source)
    assert copy.text("ImageSets/Main/train.txt") == "ab\n"
    assert copy.text("ImageSets/Main/cat_train.txt") == "ab -1\n"
    assert not {FILE, "JPEGImages/a.jpg", "SegmentationObject/a.png"} & copy.files.keys()
    assert copy.left == []


def test_decimal_commas_and_a_stale_filename(source, repaired):
    write_voc(source, "a")
    write(source / FILE, voc_text(voc_object(("10,5", 10, 30, 30)), file="IMG_1.jpg"))
    assert repaired(source).text(FILE) == voc_text(voc_object((10.5, 10, 30, 30)))


@pytest.mark.parametrize(("name", "saved_in"), [("汽车", "utf-8"), ("猫", "gb2312")])
def test_a_file_declares_the_encoding_that_it_is_saved_in(source, repaired, name, saved_in):
    """In GB2312, the second name is also valid UTF-8."""
    text = '<?xml version="1.0" encoding="{}"?>\n' + voc_text(voc_object(name=name))
    write_voc(source, "a")
    write(source / FILE, text.format("gb2312").encode("gb2312"))
    assert repaired(source).files[FILE] == text.format(saved_in).encode(saved_in)


def test_broken_xml_stays_as_it_was(source, repaired):
    write_voc(source, "a", "<object><name>cat</object>")
    write_voc(source, "b", voc_object())
    copy = repaired(source, unsafe_fixes=True)
    assert (copy.touched, copy.left) == ([], ["annotation-syntax"])


def test_no_box_is_clipped_to_an_uncertain_size(source, repaired):
    write_voc(source, "a", voc_object((10, 10, 60, 40)), width=40, height=40)
    assert repaired(source).touched == []
    guessed = repaired(source, unsafe_fixes=True)
    assert guessed.text(FILE) == voc_text(voc_object((10, 10, 60, 40)))


def test_boxes_follow_an_image_that_was_resized(source, repaired):
    write_voc(source, "a", voc_object((20, 20, 120, 80)), width=128, height=96)
    guessed = repaired(source, unsafe_fixes=True)
    assert guessed.text(FILE) == voc_text(voc_object((10, 10, 60, 40)))


def test_boxes_that_exceed_a_small_declared_size_are_not_enlarged(source, repaired):
    write_voc(source, "a", voc_object((10, 10, 60, 40)), width=32, height=24)
    guessed = repaired(source, unsafe_fixes=True)
    assert guessed.text(FILE) == voc_text(voc_object((10, 10, 60, 40)))


def test_an_inverted_box_is_corrected_by_an_unsafe_fix(source, repaired):
    write_voc(source, "a", voc_object((30, 10, 12, 30)), voc_object())
    guessed = repaired(source, unsafe_fixes=True)
    assert guessed.text(FILE) == voc_text(voc_object((12, 10, 30, 30)), voc_object())


def test_a_rare_spelling_is_merged_by_an_unsafe_fix(source, repaired):
    cats = [voc_object((n, 10, n + 9, 30)) for n in range(1, 40, 3)]
    write_voc(source, "a", *cats, voc_object(name="Cat"))
    assert repaired(source).repair.guessable == ("class-name-variant",)
    assert repaired(source, unsafe_fixes=True).text(FILE) == voc_text(*cats, voc_object())


def test_a_photo_with_exif_orientation_is_rotated_by_an_unsafe_fix(source, repaired):
    write_voc(source, "a", voc_object())
    photo(source / "JPEGImages/a.jpg", width=48, height=64, orientation=6)
    with Image.open(repaired(source, unsafe_fixes=True).root / "JPEGImages/a.jpg") as image:
        assert np.shape(image) == (48, 64, 3)
        assert ExifTags.Base.Orientation not in image.getexif()


def test_the_real_boxes_without_area_are_dropped():
    repair = detsan.fix(real_data("blood_cells"), diff=True, select=["box-degenerate"])
    assert [change.image[-9:] for change in repair.changes] == ["00338.jpg", "00343.jpg"]
    assert repair.summary["objects_after"] == 4886
