"""Dependent launch: a kernel may start while the one before it still runs.

Such a kernel takes `options`, and every program of it calls `wait_for_previous` before it touches
memory.
"""

from typing import Any

import triton
import triton.language as tl

from qgemm._backends.triton.runtime.launch import INTERPRETED, VERSION
from qgemm._backends.triton.runtime.traits import Traits


def options(device: Traits) -> dict[str, Any]:
    wanted = device.dependent_launch and VERSION >= (3, 4) and not INTERPRETED
    return {"DEPENDENT": True, "launch_pdl": True} if wanted else {}


@triton.jit
def wait_for_previous(index: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Until the kernel before has finished, and its writes can be seen.

    It depends on `index`, which is never negative, so that the assembler works that out first.
    """
    if DEPENDENT:
        PTX: tl.constexpr = "{.reg .pred p; setp.ne.s32 p, $1, -1; @p griddepcontrol.wait;} // $0"
        tl.inline_asm_elementwise(PTX, "=r,r", [index.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def let_next_start(DEPENDENT: tl.constexpr) -> None:
    """The next kernel's programs take what room there is, once all of this one's have called."""
    if DEPENDENT:
        PTX: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
