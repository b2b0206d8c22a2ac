"""Boxes, masks and detections, whether they come from files or tensors. NumPy only."""
