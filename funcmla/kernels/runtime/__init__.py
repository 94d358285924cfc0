"""Compiling, launching and replaying kernels, whichever they are."""
