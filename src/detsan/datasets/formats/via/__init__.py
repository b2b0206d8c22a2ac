"""Reads VGG Image Annotator 1 and 2: a project, or its export as JSON or CSV."""
