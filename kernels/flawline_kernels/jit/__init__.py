"""Run-time compilation with NVRTC, and kernel launches."""
