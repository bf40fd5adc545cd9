"""Reading, validating, splitting and augmenting datasets. No module here imports torch."""
