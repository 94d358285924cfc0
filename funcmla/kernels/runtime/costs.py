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
        usage = code = compiled.asm["amdgcn"]
        fields = r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
            binary.write(compiled.asm["cubin"])
            binary.flush()
            usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name)
            code = _output(triton.knobs.nvidia.nvdisasm.path, "-c", binary.name)
        fields = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (int(re.findall(field, usage)[0]) for field in fields)
    lines = code.splitlines()
    products = [i for i, line in enumerate(lines) if _MATRIX.search(line)]
    loops = [lines[i] for i in _innermost_loops(lines, products)]
    in_loop, narrow = (sum(map(bool, map(kind.search, loops))) for kind in (_SPILL, _NARROW))
    declared = 4 * sum(map(int, _DECLARED.findall(compiled.asm.get("ptx", ""))))
    shared = compiled.metadata.shared + declared
    return Cost(name, shared, registers, spilled, in_loop, len(products), narrow)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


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
