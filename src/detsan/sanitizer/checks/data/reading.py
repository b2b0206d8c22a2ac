# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.engine.reading import read_boxes as read_boxes
