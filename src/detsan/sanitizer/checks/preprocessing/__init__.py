"""Comparing the images that a model gets in training with those that it gets in evaluation."""
