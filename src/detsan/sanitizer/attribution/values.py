# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.attribution.owners import owners_by_image_index as owners_by_image_index
from detsan.sanitizer.attribution.owners import owners_by_position as owners_by_position
from detsan.sanitizer.attribution.owners import owners_of_index as owners_of_index
from detsan.sanitizer.attribution.owners import owners_of_label as owners_of_label
