"""Reads detection datasets into one table. Nothing here imports torch or repairs anything.

    dataset = read_dataset("data/cells")  # a folder, an annotation file or a data.yaml
    split = split_for_training(dataset, seed=0)  # .train and .validation are image rows
    for image in split.train:
        pixels = load_image(dataset, image)  # (H, W, 3) uint8
        rows = dataset.objects_of(image)
        labels = dataset.objects.label[rows]  # from 0, into dataset.class_names
        masks = load_masks(dataset, rows, pixels.shape[:2])  # (N, H, W) bool

The table keeps invalid values too. `check.filter_for_training` says which rows can be used for
training, and gives their boxes in pixels. `read_pixels` and `find_images` work on images that are
not part of a dataset.
"""

from detsan.datasets.folders import find_images
from detsan.datasets.formats.masks.layout import find_layout
from detsan.datasets.pixels import Channels, PixelConversion, load_image, read_pixels
from detsan.datasets.read import read_dataset
from detsan.datasets.segmentation import load_masks, load_rles
from detsan.datasets.splits import Split, split_for_training
from detsan.datasets.table import Dataset, ImageTable, MaskReading, ObjectTable
from detsan.formats import Format

__all__ = [
    "Channels",
    "Dataset",
    "Format",
    "ImageTable",
    "MaskReading",
    "ObjectTable",
    "PixelConversion",
    "Split",
    "find_images",
    "find_layout",
    "load_image",
    "load_masks",
    "load_rles",
    "read_dataset",
    "read_pixels",
    "split_for_training",
]
