"""Finds the files that show one picture: within a split, and across splits."""
