"""The names of the dataset formats. This imports nothing, so the command line can list them."""

from typing import Literal

# A name registers the `READER` in datasets/formats/NAME/reader.py, with "_" for "-".
Format = Literal["coco", "yolo", "voc", "masks", "labelme", "cvat", "label-studio", "csv", "via"]

WritableFormat = Literal["coco", "yolo"]
