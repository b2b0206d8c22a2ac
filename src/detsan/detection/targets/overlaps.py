# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.boxes import iou as iou
from detsan.detection.boxes import overlapping_pairs as overlapping_pairs
