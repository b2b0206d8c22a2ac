# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.attribution.datasets import mixes_images as mixes_images
