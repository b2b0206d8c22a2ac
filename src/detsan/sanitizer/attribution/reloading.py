# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.attribution.datasets import all_fail_with as all_fail_with
from detsan.sanitizer.attribution.datasets import odd_images as odd_images
