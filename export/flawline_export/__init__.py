"""Exports checkpoints to ONNX bundles, and builds TensorRT engines from bundles."""
