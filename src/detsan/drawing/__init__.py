"""Draws boxes and masks on an image, using only NumPy and Pillow."""

from detsan.drawing.canvas import Canvas, data_url
from detsan.drawing.objects import draw_objects

__all__ = ["Canvas", "data_url", "draw_objects"]
