"""Cases, a float64 oracle and tolerances, for testing attention functions."""

from funcmla.testing.cases import MODELS, Case, Inputs, Widths
from funcmla.testing.ranks import shard_cache, simulate_ranks
from funcmla.testing.reference import oracle
from funcmla.testing.tolerances import TOLERANCES, assert_equal_states

__all__ = ["MODELS", "TOLERANCES", "Case", "Inputs", "Widths", "assert_equal_states", "oracle", "shard_cache", "simulate_ranks"]
