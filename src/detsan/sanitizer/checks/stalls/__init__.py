"""A run that stops getting batches."""
