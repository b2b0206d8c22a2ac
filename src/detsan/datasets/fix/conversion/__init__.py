"""Writes any dataset as COCO or YOLO, and lists what that format cannot hold."""

from detsan.datasets.fix.conversion.convert import convert

__all__ = ["convert"]
