"""Transforms, defect synthesis and simulated parts."""
