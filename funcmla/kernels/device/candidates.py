"""Top-k's lists of candidates. An entry has 64 bits: a score, and above it that score's column.

A list is a pointer to global memory, or a `shared_array`.
"""

import triton
import triton.language as tl

_ABSENT = tl.constexpr(0x7FC00000)  # NaN, in column 0


@triton.jit
def entry_at(candidates, index):
    return candidates + index if candidates.dtype.is_ptr() else candidates + 8 * index


@triton.jit
def _load(at, mask):
    if at.dtype.is_ptr():
        return tl.load(at, mask, _ABSENT)
    else:
        load: tl.constexpr = "mov.b64 $0, $3; @$2 ld.shared.b64 $0, [$1];"
        operands = [at, mask, tl.cast(_ABSENT, tl.int64)]
        return tl.inline_asm_elementwise(load, "=&l,r,b,l", operands, tl.int64, False, 1)


@triton.jit
def load_candidates(candidates, index, mask):
    """Returns scores, which are NaN where the mask is false, and columns."""
    entry = _load(entry_at(candidates, index), mask)
    return entry.to(tl.int32).to(tl.float32, bitcast=True), (entry >> 32).to(tl.int32)


@triton.jit
def copy_candidates(source, index, target, place, mask):
    entry, at = _load(entry_at(source, index), mask), entry_at(target, place)
    if at.dtype.is_ptr():
        tl.store(at, entry, mask)
    else:
        store: tl.constexpr = "@$3 st.shared.b64 [$1], $2; // $0"
        tl.inline_asm_elementwise(store, "=r,r,l,b", [at, entry, mask], tl.int32, False, 1)


@triton.jit
def append_reaching(at, score, column, floor):
    """Stores the scores that reach the floor, and returns each one's next free address."""
    if at.dtype.is_ptr():
        entry = column.to(tl.int64) << 32 | score.to(tl.uint32, bitcast=True).to(tl.int64)
        tl.store(at, entry, score >= floor)
        return at + (score >= floor).to(tl.int32)
    else:  # it compares again, or the compiler would spill the flags that were counted earlier
        code: tl.constexpr = """{ .reg .pred p; .reg .b32 step; setp.ge.f32 p, $2, $4;
            @p st.shared.v2.b32 [$1], {$2, $3}; selp.b32 step, 8, 0, p; add.s32 $0, $1, step; }"""
        operands = [at, score, column, floor]
        return tl.inline_asm_elementwise(code, "=r,r,f,r,f", operands, tl.int32, False, 1)
