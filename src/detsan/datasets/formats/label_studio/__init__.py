"""Reads Label Studio's JSON and JSON-MIN exports: a list of tasks, each with its images."""
