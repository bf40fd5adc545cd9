"""CUDA, TensorRT and GPU libraries, emulated on the CPU."""
