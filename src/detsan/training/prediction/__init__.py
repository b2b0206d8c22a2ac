"""Using a trained detector on new images, and writing what it finds."""
