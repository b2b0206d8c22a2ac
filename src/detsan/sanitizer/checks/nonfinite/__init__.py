"""Watching losses and gradients, and finding where a NaN or an infinity was born."""
