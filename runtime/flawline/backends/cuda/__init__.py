"""The CUDA backend. Its modules are imported only when a GPU is requested."""
