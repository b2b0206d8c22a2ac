"""Noticing when the ranks of a job part ways."""
