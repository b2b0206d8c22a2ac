"""Which samples are in a batch, and which of them is to blame."""
