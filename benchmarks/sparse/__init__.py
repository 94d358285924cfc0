"""Sparse attention and the indexer against their peers."""
