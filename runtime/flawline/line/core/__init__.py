"""Parts, their order and deadlines, and the detector threads."""
