"""funcmla against other MLA kernels: `python -m benchmarks --help`."""
