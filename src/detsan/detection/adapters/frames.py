# TEMPORARY: old import paths, which plans/boxes.sh deletes
# ruff: noqa
from detsan.detection.adapters.outputs import SizeHW as SizeHW
from detsan.detection.adapters.outputs import original_frames as original_frames
from detsan.detection.adapters.outputs import unpadded_sizes as unpadded_sizes
