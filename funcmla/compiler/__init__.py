"""Interpreters of the primitives, as kernels and as a record, and the calls that pick one."""
