"""Counting through a block of entries, with few exchanges between threads.

Triton deals a vector's elements to the threads in turn. A block's entries are so ordered that each
warp then holds adjacent ones, in runs of 32. Its loads coalesce, and a running count crosses the
warps only once.
"""

import triton
import triton.language as tl


@triton.jit
def block_of(SIZE: tl.constexpr, THREADS: tl.constexpr):
    """Returns the entries' indices."""
    element = tl.arange(0, SIZE)
    thread, run = element % THREADS, element // THREADS
    return thread // 32 * (32 * SIZE // THREADS) + thread % 32 + run * 32


@triton.jit
def by_thread(block, THREADS: tl.constexpr):
    """Returns a block with one column for each thread."""
    return block.reshape(block.numel // THREADS, THREADS)


@triton.jit
def ones(word):
    """Returns the number of set bits. LLVM knows this idiom, and makes it one instruction."""
    word = word.to(tl.uint32, bitcast=True)
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def count_flags(flags, THREADS: tl.constexpr):
    # Within a thread, floats take fewer instructions. Across a warp, integers do.
    return tl.sum(tl.sum(by_thread(tl.where(flags, 1.0, 0.0), THREADS), 0).to(tl.int32), 0)


@triton.jit
def _by_run(block):
    return block.reshape(block.numel // 32, 32)


@triton.jit
def _run_sums(block):
    """Returns the sum of each entry's run."""
    runs = _by_run(block)
    return tl.sum(runs, 1, keep_dims=True).broadcast_to(runs.shape).reshape(block.shape)


@triton.jit
def _across_runs(in_run, run_sums, THREADS: tl.constexpr):
    """Adds the earlier runs' sums to a count within each run. Also returns the sum of all."""
    runs = by_thread(run_sums, THREADS)
    warps = tl.sum(runs, 0, keep_dims=True)
    once = tl.where(tl.arange(0, THREADS)[None, :] % 32 == 0, warps, 0)
    earlier = tl.cumsum(runs, 0) - runs + (tl.cumsum(once, 1) - warps)
    return in_run + earlier.reshape(in_run.shape), tl.sum(tl.sum(once, 0), 0)


@triton.jit
def sums_before(counts, THREADS: tl.constexpr):
    """Returns the sum of the counts before each entry, and that of all."""
    in_run = tl.cumsum(_by_run(counts), 1).reshape(counts.shape) - counts
    return _across_runs(in_run, _run_sums(counts), THREADS)


@triton.jit
def flags_before(flags, THREADS: tl.constexpr):
    """Does what `sums_before` does, for flags. Those of a run fit one word."""
    bit = 1 << tl.arange(0, flags.numel) % 32
    word = _run_sums(tl.where(flags, bit, 0))
    return _across_runs(ones(word & (bit - 1)), ones(word), THREADS)
