"""Masks stored as image files: one id map per image, or one file per object."""
