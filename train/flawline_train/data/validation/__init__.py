"""The dataset scan, and its diagnostics and statistics."""
