"""Box losses, anchor assignment and the detection loss."""
