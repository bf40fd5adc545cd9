"""Benchmarks of the ADConv and HAM kernels: rooflines, error checks, the tiling sweep and speedups over cuDNN."""
