"""What is particular to CUDA GPUs or to CPUs: kernels, compiler options and rewrites."""
