"""NVIDIA GPUs: fused kernels, and compiling for a GPU that this machine does not have."""
