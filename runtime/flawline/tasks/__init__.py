"""Postprocessing for each type of model."""
