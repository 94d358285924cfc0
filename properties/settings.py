"""Where the laws run: each backend, with the dtypes and sizes that it is tried on."""

from typing import NamedTuple

import pytest
import torch

import funcmla as fm
from funcmla.testing import MODELS, assert_equal_states, strategies

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Setting(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype
    model: str | None = None  # None: any small widths
    page_sizes: tuple[int, ...] | None = None

    def cases(self, **options):
        if self.model:
            options["of_widths"] = [MODELS[self.model]]
        if self.device == "cuda":
            larger = {"of_heads": [1, 3, 16, 20, 72], "max_query_len": 260, "max_context": 1200}
            options = larger | options
        return strategies.cases(of_page_sizes=self.page_sizes, **options)

    def moving(self, move):
        """Moved keys form pages of `interleave`, and a GPU would compile decode for each size."""
        return {"absorbed": False} if move == "keys" and self.device == "cuda" else {}

    @property
    def nested_moves(self):
        return ["states"] if self.moving("keys") else ["states", "keys"]

    def compiled(self, f):
        return fm.jit(f, backend=self.backend)

    def assert_equals_oracle(self, f, case, *, on_device=False, **options):
        values = case.values(self.dtype, self.device)
        state = self.compiled(f)(*case.inputs(values=values, on_device=on_device))
        assert state.out.dtype == self.dtype
        assert state.lse.dtype == (F64 if self.dtype == F64 else F32)
        assert_equal_states(state, case.expected(values, **options))

    def assert_nested_equals_oracle(self, f, case, shard, nesting, **options):
        values = case.values(self.dtype, self.device)

        def build(group):
            return self.compiled(nesting.build(f, group))

        if shard is None:
            states = [build(None)(*case.inputs(values=values))]
        else:
            states = case.across_ranks(build, values, shard.world, shard.interleave)
        for state in states:
            assert_equal_states(state, case.expected(values, **options))


def _param(setting, *marks):
    name = "-".join([setting.backend, str(setting.dtype)[6:], setting.model or "small"])
    return pytest.param(setting, id=name, marks=marks)


# A GPU compiles a kernel for each set of widths and each page size, so there they are listed.
_ON_GPU = [
    ("triton", BF16, "deepseek", (1, 64)),
    ("triton", F16, "smollm2", (48,)),
    ("triton", F32, "minicpm3", (7,)),
    ("hopper", BF16, "deepseek", (16, 64)),
    ("hopper", F16, "glm-4.7-flash", (128,)),
    ("hopper", BF16, "minicpm3", (96,)),
]
SETTINGS = [_param(Setting("torch", "cpu", dtype)) for dtype in (F64, F32, BF16)]
if torch.cuda.is_available():
    for backend, *rest in _ON_GPU:
        mark = pytest.mark.hopper if backend == "hopper" else pytest.mark.gpu
        SETTINGS.append(_param(Setting(backend, "cuda", *rest), pytest.mark.gpu, mark))
else:
    SETTINGS += [
        _param(Setting("triton", "cpu", dtype), pytest.mark.kernels) for dtype in (F32, BF16)
    ]

# The interpreter is slow, and float32 shows a wrong key that bfloat16's tolerance would hide.
_SLOW = Setting("triton", "cpu", BF16)
everywhere = pytest.mark.parametrize("setting", [s for s in SETTINGS if s.values[0] != _SLOW])
in_every_dtype = pytest.mark.parametrize(
    "setting",
    [_param(_SLOW, *s.marks, pytest.mark.thorough) if _SLOW in s.values else s for s in SETTINGS],
)
