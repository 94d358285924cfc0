"""Triton and Gluon kernels: tensors in, tensors out.

Kernel parameters in capitals are compile-time constants.
"""
