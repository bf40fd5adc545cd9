"""Timing, runners and inputs that the benchmarks share."""
