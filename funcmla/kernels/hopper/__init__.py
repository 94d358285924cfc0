"""Kernels in Gluon for sm_90. Importing them may fail, as Gluon is experimental."""
