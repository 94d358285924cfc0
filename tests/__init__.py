"""Examples, errors, regressions and GPU tests."""
