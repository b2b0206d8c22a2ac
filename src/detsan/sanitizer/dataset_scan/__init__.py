"""Checking a torch Dataset by loading each of its samples, with its own transforms."""
