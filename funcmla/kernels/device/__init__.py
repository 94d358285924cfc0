"""Device functions that the portable and the Hopper kernels share."""
