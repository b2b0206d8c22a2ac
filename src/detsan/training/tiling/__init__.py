"""Detecting objects in an image of any size: whole, or in overlapping tiles that are merged."""
