"""The CPU backend on OpenVINO."""
