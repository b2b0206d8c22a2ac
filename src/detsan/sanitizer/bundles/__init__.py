"""Saving an error with its data as a bundle, and replaying it. See docs/formats.md."""
