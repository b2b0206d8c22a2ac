# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.targets.objects import Contract as Contract
