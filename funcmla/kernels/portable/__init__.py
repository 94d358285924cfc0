"""Kernels in plain Triton: one source for NVIDIA, AMD and the interpreter."""
