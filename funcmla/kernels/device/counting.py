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
def flags_before(flags, THREADS: tl.constexpr):
    """Returns how many flags are set before each entry, and in all."""
    lane = tl.arange(0, THREADS)[None, :] % 32
    bits = tl.where(by_thread(flags, THREADS), 1 << lane, 0).reshape(flags.numel // 32, 32)
    words = tl.sum(bits, 1, keep_dims=True).broadcast_to(bits.shape).reshape(flags.numel)
    words = by_thread(words, THREADS)
    runs = ones(words)
    warps = tl.sum(runs, 0, keep_dims=True)
    once = tl.where(lane == 0, warps, 0)
    earlier = tl.cumsum(runs, 0) - runs + (tl.cumsum(once, 1) - warps)
    before = earlier + ones(words & ((1 << lane) - 1))
    return before.reshape(flags.numel), tl.sum(tl.sum(once, 0), 0)
