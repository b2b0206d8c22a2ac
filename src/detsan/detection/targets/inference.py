# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.targets.conventions import ConventionInference as ConventionInference
from detsan.detection.boxes import is_placeholder as is_placeholder
