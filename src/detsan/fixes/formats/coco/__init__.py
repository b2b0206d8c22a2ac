"""Edits COCO files."""
