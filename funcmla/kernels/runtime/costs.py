"""What a compiled kernel uses, read from its machine code."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

_MATRIX = re.compile(r"\b(HMMA|QMMA|HGMMA|QGMMA|UTCHMMA|UTCQMMA|v_mfma|v_wmma)")
_SPILL = re.compile(r"\b(LDL|STL|scratch_load|scratch_store)|Folded (Spill|Reload)")
_NARROW = re.compile(r"\bLDG\S*\.[US](8|16)\b|(global|buffer)_load_([us](byte|short|8|16)|d16)")
_DECLARED = re.compile(r"\.shared .*\.b32 \w+\[(\d+)\]")  # in inline PTX, unknown to Triton
_INSTRUCTION = re.compile(r"\s+(?:/\*\w+\*/\s+(?:@\S+\s+)?)?([A-Za-z][\w.]*)")
_LABEL = re.compile(r"^(\.L\w+):")
_BRANCH = re.compile(r"\b(?:BRA|s_cbranch|s_branch)\S*\s.*?(\.L\w+)")


class Cost(NamedTuple):
    kernel: str
    shared_bytes: int
    registers: int
    spilled_bytes: int  # per thread
    spills_in_loop: int  # instructions, in the innermost loops around matrix instructions
    matrix_instructions: int
    narrow_loads: int  # instructions in those loops that read only 8 or 16 bits of global memory

    def __str__(self) -> str:
        return (
            f"{self.kernel}: {self.shared_bytes:,} bytes shared, {self.registers} registers, "
            f"{self.spilled_bytes} bytes spilled ({self.spills_in_loop} spills in the main loop), "
            f"{self.matrix_instructions} matrix instructions"
        )


def cost_of(name: str, compiled: Any) -> Cost:
    if "amdgcn" in compiled.asm:
        usage = compiled.asm["amdgcn"]
        fields = r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)"
    else:
        usage = _read(compiled, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        fields = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (int(re.findall(field, usage)[0]) for field in fields)
    lines = _assembly(compiled)
    products, loop = _count(_MATRIX, lines), _main_loop(lines)
    declared = 4 * sum(map(int, _DECLARED.findall(compiled.asm.get("ptx", ""))))
    shared = compiled.metadata.shared + declared
    spills, narrow = _count(_SPILL, loop), _count(_NARROW, loop)
    return Cost(name, shared, registers, spilled, spills, products, narrow)


def cost_and_loop(name: str, compiled: Any) -> tuple[Cost, list[str]]:
    """Returns the cost, and the name of each instruction in the main loop."""
    found = map(_INSTRUCTION.match, _main_loop(_assembly(compiled)))
    return cost_of(name, compiled), [instruction[1] for instruction in found if instruction]


def _assembly(compiled: Any) -> list[str]:
    code: str = compiled.asm.get("amdgcn") or _read(
        compiled, triton.knobs.nvidia.nvdisasm.path, "-c"
    )
    return code.splitlines()


def _read(compiled: Any, *command: str) -> str:
    """Returns what one of NVIDIA's tools says of a kernel's binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        return subprocess.check_output([*command, binary.name], text=True)


def _count(kind: re.Pattern[str], lines: list[str]) -> int:
    return sum(map(bool, map(kind.search, lines)))


def _main_loop(lines: list[str]) -> list[str]:
    products = [i for i, line in enumerate(lines) if _MATRIX.search(line)]
    return [lines[i] for i in sorted(_innermost_loops(lines, products))]


def _innermost_loops(lines: list[str], around: list[int]) -> set[int]:
    """Returns the line numbers of the smallest loops that hold the lines `around`.

    A loop is a label and a branch back to it.
    """
    labels: dict[str, int] = {}
    loops = []
    for i, line in enumerate(lines):
        if label := _LABEL.match(line):
            labels[label[1]] = i
        # A wait that must retry jumps to the kernel's end and back, which makes no loop.
        elif "TRYWAIT" in "".join(lines[i - 2 : i]):
            continue
        elif (branch := _BRANCH.search(line)) and branch[1] in labels:
            loops.append(range(labels[branch[1]], i))
    # A loop with a matrix loop inside it only sets that one up.
    holding = [loop for loop in loops if any(i in loop for i in around)]
    inner = [a for a in holding if not any(b != a and b[0] in a and b[-1] in a for b in holding)]
    smallest = {min((a for a in inner if i in a), key=len, default=range(0)) for i in around}
    return {i for loop in smallest for i in loop}
