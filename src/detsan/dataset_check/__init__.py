"""Checking a torch Dataset by drawing each of its samples, through its own transforms."""
