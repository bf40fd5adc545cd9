"""Evaluating a model on labeled images, and selecting its thresholds."""
