"""The named problems: DeepSeek's widths, in bfloat16 and on pages of 64 unless stated."""

from collections.abc import Callable

from benchmarks.prefixes import shared_decode
from benchmarks.problems import Problem, decode, prefill, whole_call

RAGGED = [int(256 * 2 ** (8 * (i / 63) ** 2)) for i in range(64)]

# name: (description, the problem, its arguments after `peers`)
ROWS: dict[str, tuple[str, Callable[..., Problem], tuple[object, ...]]] = {
    "D1": ("16 heads, 128 × 4,096", decode, (16, 1, [4096] * 128)),
    "D2": ("16 heads, 32 × 1,024", decode, (16, 1, [1024] * 32)),
    "D3": ("16 heads, 1 × 32,768", decode, (16, 1, [32768])),
    "D4": ("16 heads, 64 from 256 to 65,536", decode, (16, 1, RAGGED)),
    "D5": ("32 heads, 128 × 4,096", decode, (32, 1, [4096] * 128)),
    "D6": ("16 heads, 4 new, 128 × 4,096", decode, (16, 4, [4096] * 128)),
    "D7": ("128 heads, 128 × 4,096", decode, (128, 1, [4096] * 128)),
    "D8": ("128 heads, 2 new, 64 × 8,192", decode, (128, 2, [8192] * 64)),
    "D9": ("128 heads, 1 × 32,768", decode, (128, 1, [32768])),
    "D10": ("D7, pages of 16", decode, (128, 1, [4096] * 128, 16)),
    "D11": ("D1, pages of 1", decode, (16, 1, [4096] * 128, 1)),
    "D12": ("D7, pages of 1", decode, (128, 1, [4096] * 128, 1)),
    "P1": ("16 heads, 8 × 1,024", prefill, (16, [1024] * 8)),
    "P2": ("16 heads, 1 × 8,192", prefill, (16, [8192])),
    "P3": ("128 heads, 1 × 4,096", prefill, (128, [4096])),
    "P4": ("16 heads, 1 × 32,768", prefill, (16, [32768])),
    "K1": ("16 heads, 256 queries on 65,536", prefill, (16, [256], [65536])),
    "K2": ("16 heads, 512 queries on 32,768", prefill, (16, [512], [32768])),
    "K3": ("4 heads, 1,024 queries on 32,768", prefill, (4, [1024], [32768])),
    "K4": ("K1 inside chunked", whole_call, (16, 256, 65536, 0, True)),
    "K5": ("K2 inside chunked", whole_call, (16, 512, 32768, 0, True)),
    "K6": ("K3 inside chunked", whole_call, (4, 1024, 32768, 0, True)),
    "C1": ("16 heads, 2,048 new on 32,768", whole_call, (16, 2048, 32768)),
    "C2": ("128 heads, 2,048 new on 32,768", whole_call, (128, 2048, 32768)),
    "C3": ("16 heads, 8,192 new on 131,072", whole_call, (16, 8192, 131072)),
    "C4": ("16 heads, 64 new on 32,768", whole_call, (16, 64, 32768)),
    "M1": ("64 decodes at 4,096, and C1", whole_call, (16, 2048, 32768, 64)),
    "F1": ("D1, float8 cache", decode, (16, 1, [4096] * 128, 64, True)),
    "F2": ("D7, float8 cache", decode, (128, 1, [4096] * 128, 64, True)),
    "F3": ("16 heads, 2 new, 96 × 5,000, float8 cache", decode, (16, 2, [5000] * 96, 64, True)),
    "F4": ("16 heads, 4 new, 96 × 5,000, float8 cache", decode, (16, 4, [5000] * 96, 64, True)),
    "F5": ("64 heads, 96 × 5,000, float8 cache", decode, (64, 1, [5000] * 96, 64, True)),
    "F6": ("128 heads, 2 new, 96 × 5,000, float8 cache", decode, (128, 2, [5000] * 96, 64, True)),
    "X1": ("16 heads, 128 × (16,384 + 512)", shared_decode, (16, 128, 16384, 512)),
    "X2": ("16 heads, 8 × (65,536 + 256)", shared_decode, (16, 8, 65536, 256)),
    "X3": ("16 heads, 32 × (4,096 + 1,024)", shared_decode, (16, 32, 4096, 1024)),
    "X4": ("64 heads, 256 × (8,192 + 256), weights", shared_decode, (64, 256, 8192, 256, True)),
    "X5": ("128 heads, 128 × (16,384 + 512), weights", shared_decode, (128, 128, 16384, 512, True)),
}
