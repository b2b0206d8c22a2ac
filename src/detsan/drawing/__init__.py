"""Draws boxes and masks on an image, using only NumPy and Pillow."""

from detsan.drawing.objects import draw_objects

__all__ = ["draw_objects"]
