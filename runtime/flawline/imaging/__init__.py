"""Pixel formats, frames, frame statistics and geometry."""
