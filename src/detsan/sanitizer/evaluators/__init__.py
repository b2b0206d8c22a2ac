"""Watching what evaluators score. It needs NumPy and no torch, so scoring scripts are seen too."""

# The modules that define an evaluator with the interface of pycocotools.
COCO_MODULES = ("pycocotools.cocoeval", "faster_coco_eval.core.faster_eval_api", "hotcoco")
