"""Arrays of 32-bit words that a program's threads index freely.

Triton gives no such access to shared memory, so on NVIDIA these functions use PTX. An array is an
integer address in shared memory, or a pointer to global memory. `tl.debug_barrier` orders both.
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
def word_at(array, index):
    return array + index if array.dtype.is_ptr() else array + 4 * index


@triton.jit
def read(array, index, mask, other):
    at = word_at(array, index)
    if array.dtype.is_ptr():
        return tl.load(at, mask, other)
    else:
        load: tl.constexpr = "mov.b32 $0, $3; @$2 ld.shared.b32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=&r,r,b,r", [at, mask, other], tl.int32, False, 1)


@triton.jit
def write(array, index, word, mask):
    at = word_at(array, index)
    if array.dtype.is_ptr():
        tl.store(at, word, mask)
    else:
        store: tl.constexpr = "@$3 st.shared.b32 [$1], $2; // $0"
        tl.inline_asm_elementwise(store, "=r,r,r,b", [at, word, mask], tl.int32, False, 1)


@triton.jit
def increment(array, index):
    """Adds one, atomically, in shared memory. No two threads may hold one element of `index`."""
    add: tl.constexpr = "red.shared.add.u32 [$1], 1; // $0"
    tl.inline_asm_elementwise(add, "=r,r", [word_at(array, index)], tl.int32, False, 1)
