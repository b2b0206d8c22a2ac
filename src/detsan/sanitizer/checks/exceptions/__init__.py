"""Exceptions that end a run, or that a loader raises."""
