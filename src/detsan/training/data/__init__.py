"""From a dataset's files to batches: what to use, in which order, and how to load it."""
