"""`run --rehearse`: short loops, and no change to a real file."""
