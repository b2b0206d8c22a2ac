"""Draws boxes and masks on an image. Nothing here imports torch."""

from detsan.pages.drawing.canvas import Canvas, data_url
from detsan.pages.drawing.objects import draw_objects

__all__ = ["Canvas", "data_url", "draw_objects"]
