"""Checks of what the loaders hand to the model, over many batches."""
