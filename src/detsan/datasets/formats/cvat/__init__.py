"""Reads "CVAT for images": one XML file for a task or a project."""
