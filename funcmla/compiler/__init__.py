"""Interpreters of the primitives, as kernels and as a record, and the entry points that pick one."""
