# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.images import find_images, image_sizes
from typing import Any


def input_sizes(args: Any, kwargs: Any) -> list[tuple[int, int]]:
    return image_sizes(find_images((args, kwargs)))


from detsan.detection.images import find_images, image_sizes
from typing import Any

sizes_of = image_sizes
