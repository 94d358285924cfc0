"""From sm_90 on, a kernel launched with `launch_pdl` may start before the one ahead of it ends."""

import triton
import triton.language as tl


@triton.jit
def let_next_kernel_start():
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def wait_for_previous_kernel():
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
