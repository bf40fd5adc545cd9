"""One launcher for each kernel."""
