"""`make gpu-check`: the checks and benchmarks that need a real GPU, with one JSON report."""
