"""The bundle format and its ONNX graph."""
