"""Writes any dataset as COCO or YOLO, and lists what that format cannot hold."""

from detsan.fixes.conversion.convert import convert

__all__ = ["convert"]
