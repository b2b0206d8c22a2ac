"""Where the images and the boxes are in a batch, a sample or a model's call.

Each way of passing them has one adapter. No other code in detsan knows these layouts. Adapters go
by shapes, keys and class names, and import neither torch nor the frameworks.
"""

from detsan.detection.adapters.adapter import Adapter, DetectionBatch
from detsan.detection.adapters.search import adapter_for, parse_batch, parse_call, parse_sample

__all__ = ["Adapter", "DetectionBatch", "adapter_for", "parse_batch", "parse_call", "parse_sample"]
