"""Training: produces a checkpoint from a dataset and a recipe."""
