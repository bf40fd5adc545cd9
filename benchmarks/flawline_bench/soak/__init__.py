"""Station benchmarks: a soak test with injected faults, and the latency that the station adds to the detector."""
