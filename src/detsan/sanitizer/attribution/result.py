# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.sanitizer.attribution.finder import Attribution as Attribution
