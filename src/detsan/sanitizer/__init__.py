"""Watching a live process.

The sanitizer is a guest there: it imports only torch, NumPy and the standard library, and leaves a
healthy run exactly as it was.
"""
