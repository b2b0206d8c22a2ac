"""What the editors and writers share. Reading a dataset imports none of it."""
