# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.adapters.outputs import SizeHW as SizeHW
from detsan.detection.adapters.outputs import original_frames as original_frames
from detsan.detection.adapters.outputs import unpadded_sizes as unpadded_sizes
from detsan.detection.images import find_images, image_sizes
from typing import Any


def images_in(inputs: Any) -> Any:
    return find_images(inputs, any_channels=True)
