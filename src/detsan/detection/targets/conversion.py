# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.targets.batch import target_to_numpy as target_to_numpy
from detsan.detection.arrays import to_numpy as to_numpy
