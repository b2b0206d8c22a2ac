"""The checks of a live run."""
