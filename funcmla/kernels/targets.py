"""The GPUs that kernels are built for."""

import os
from functools import cache
from typing import NamedTuple

import torch


class Target(NamedTuple):
    name: str
    cores: int
    shared_bytes: int  # the most that one program may use

    @property
    def capability(self) -> int:
        """Returns NVIDIA's compute capability, such as 90, or 0 on anything else."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    def converts(self, float8: torch.dtype) -> bool:
        """Returns whether the hardware widens this format. Otherwise kernels decode its bytes."""
        if self.capability >= 89 or self.name == "gfx950":
            return float8 == torch.float8_e4m3fn
        return self.name == "gfx942" and float8 == torch.float8_e4m3fnuz


# For a GPU that is absent. The core counts are those of a typical card, and only size the grids.
TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", 104, 65_536),
        Target("gfx942", 304, 65_536),
        Target("gfx950", 256, 163_840),
        Target("gfx1100", 48, 65_536),
        Target("sm_80", 108, 166_912),
        Target("sm_86", 84, 101_376),
        Target("sm_89", 128, 101_376),
        Target("sm_90", 132, 232_448),
        Target("sm_100", 148, 232_448),
        Target("sm_120", 170, 101_376),
    )
}
# Few cores keep the interpreter quick, and three of them still split keys unevenly.
INTERPRETER = Target("interpreter", 3, 232_448)


@cache
def target_of(device: torch.device) -> Target:
    """Returns what Triton will compile for, which its `TRITON_OVERRIDE_ARCH` may change."""
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = found.gcnArchName.split(":")[0]
        shared = TARGETS[name].shared_bytes if name in TARGETS else 65_536
    else:
        name = f"sm_{found.major}{found.minor}"
        shared = found.shared_memory_per_block_optin  # type: ignore[attr-defined,unused-ignore]
        if other := TARGETS.get(os.environ.get("TRITON_OVERRIDE_ARCH", "").replace("sm", "sm_")):
            name, shared = other.name, min(shared, other.shared_bytes)
    return Target(name, found.multi_processor_count, shared)
