"""Benchmarks of flawline against baselines and the published results."""
