"""Saving the first batches of training and of validation, for the page of `--html`."""
