# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.arrays import dtype_name as dtype_name
from detsan.detection.targets.batch import target_to_numpy as target_to_numpy
