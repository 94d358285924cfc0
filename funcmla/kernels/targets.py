"""The GPUs that kernels are built for."""

from functools import cache
from typing import NamedTuple

import torch


class Target(NamedTuple):
    name: str
    cores: int
    shared_bytes: int  # the most that one program may use

    @property
    def amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can be launched before the one that it depends on has ended."""
        return self.name.startswith("sm_") and int(self.name[3:]) >= 90

    def converts(self, float8: torch.dtype) -> bool:
        """Whether the hardware widens this format. Otherwise kernels decode its bytes."""
        if self.name.startswith("sm_"):
            return float8 == torch.float8_e4m3fn and int(self.name[3:]) >= 89
        native = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
        return native.get(self.name) == float8


H100 = Target("sm_90", 132, 232_448)
# Few cores keep the interpreter quick, and three of them still split keys unevenly.
INTERPRETER = Target("interpreter", 3, 232_448)


@cache
def target_of(device: torch.device) -> Target:
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name, shared = found.gcnArchName.split(":")[0], getattr(found, "shared_memory_per_block", 0)
    else:
        name, shared = f"sm_{found.major}{found.minor}", found.shared_memory_per_block_optin
    return Target(name, found.multi_processor_count, shared or 65_536)
