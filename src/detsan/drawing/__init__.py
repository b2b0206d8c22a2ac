"""Boxes and masks on an image, with NumPy and Pillow alone."""

from detsan.drawing.objects import draw_objects

__all__ = ["draw_objects"]
