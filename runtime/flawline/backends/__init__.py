"""The CPU and GPU backends, and the selection between them."""
