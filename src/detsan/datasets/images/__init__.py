"""Decodes image files. `datasets.pixels` turns their values into 8-bit RGB."""
