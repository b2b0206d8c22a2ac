"""Edits YOLO label files and configs."""
