"""Arrays of 32-bit words in NVIDIA's shared memory, which a program's threads index freely.

Triton gives no such access, so these functions are PTX. An array is its address, an integer.
`tl.debug_barrier` orders the accesses of different threads.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.jit
def shared_array(WORDS: tl.constexpr):
    """Call it outside loops and branches, which the compiler may copy. The limit is 48 KiB."""
    return tl.inline_asm_elementwise(_declaration(WORDS), "=r", [], tl.int32, False, 1)


@triton.jit
def read(array, index):
    load: tl.constexpr = "ld.shared.b32 $0, [$1];"
    return tl.inline_asm_elementwise(load, "=r,r", [array + 4 * index], tl.int32, False, 1)


@triton.jit
def write(array, index, word, mask):
    store: tl.constexpr = "@$3 st.shared.b32 [$1], $2; // $0"
    operands = [array + 4 * index, word, mask]
    tl.inline_asm_elementwise(store, "=r,r,r,b", operands, tl.int32, False, 1)


@triton.jit
def increment(array, index):
    """Adds one, atomically. No two threads may hold the same element of `index`."""
    add: tl.constexpr = "red.shared.add.u32 [$1], 1; // $0"
    tl.inline_asm_elementwise(add, "=r,r", [array + 4 * index], tl.int32, False, 1)
