"""Finding which samples are in a batch, and which of them caused a fault."""
