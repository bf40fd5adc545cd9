"""ONNX export, quantization and the FP16 range check."""
