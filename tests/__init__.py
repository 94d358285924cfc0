"""Examples, errors, regressions and GPU tests, in folders that mirror the package."""
