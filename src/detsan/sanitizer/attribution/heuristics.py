# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.attribution.owners import has_extreme_values as has_extreme_values
from detsan.sanitizer.attribution.owners import with_flat_boxes as with_flat_boxes
from detsan.sanitizer.attribution.owners import with_non_finite_values as with_non_finite_values
from detsan.sanitizer.attribution.owners import without_objects as without_objects
