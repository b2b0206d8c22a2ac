# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.arrays import is_list_of as is_list_of
from detsan.detection.arrays import plain as plain
