"""Latency, accuracy and the tables of the papers."""
