"""Darknet's own files: a network from a .cfg, and its parameters from a .weights."""
