"""Edits Pascal VOC's XML files."""
