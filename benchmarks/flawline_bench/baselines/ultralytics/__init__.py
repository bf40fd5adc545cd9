"""Comparisons with Ultralytics, which is only a baseline and never a part of the product."""
