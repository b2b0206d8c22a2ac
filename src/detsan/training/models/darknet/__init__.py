"""Darknet's file formats: the network in a .cfg, and its parameters in a .weights file."""
