"""The rules on boxes, labels and masks, applied to the batches of a live run."""
