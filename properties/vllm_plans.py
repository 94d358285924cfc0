"""How many chunks vLLM would plan, to compare funcmla's planner with."""

import math


def padded(keys, cycle):
    return math.ceil(keys / cycle) * cycle


def vllm_chunk_count(lengths, max_keys, unit, cycle):
    """vLLM 0.35's rule, which tests/core/test_vllm_layout.py holds to its recorded plans."""
    count, free = 0, 0
    for left in lengths:
        free = free if left else 0
        while left:
            if padded(left, cycle) > free and free < unit:
                count, free = count + 1, max_keys // unit * unit
            taken = left if padded(left, cycle) <= free else free // unit * unit
            free = free - padded(taken, cycle) if taken == left else 0
            left -= taken
    return count
