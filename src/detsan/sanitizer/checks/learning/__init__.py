"""Weights and optimizers: what is loaded, restored, given gradients and stepped."""
