"""Alarms, drift detection and metrics."""
