"""`_core.epilogue.ExpertGate`, for a tile whose columns are gate and up channels in turn."""

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.activations import activate


@triton.jit
def _soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """LIMIT * tanh(x / LIMIT). Near 0 the sigmoid's form would cancel, so a series serves."""
    t = x / LIMIT
    return tl.where(tl.abs(t) < 2**-5, x * (1 - t * t / 3), LIMIT * (2 * tl.sigmoid(2 * t) - 1))


@triton.jit
def gate_pairs(
    tile: tl.tensor,
    NAME: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    CLAMP: tl.constexpr,
) -> tl.tensor:
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    if UP_LIMIT is not None:
        if CLAMP == "soft":
            up = _soft_cap(up, UP_LIMIT)
        else:
            up = tl.where(up > UP_LIMIT, UP_LIMIT, tl.where(up < -UP_LIMIT, -UP_LIMIT, up))
    if GATE_LIMIT is None:
        hidden = activate(gate, up, NAME)
    elif CLAMP == "soft":
        hidden = _soft_cap(gate, GATE_LIMIT) * tl.sigmoid(gate) * up
    elif CLAMP == "output":
        gate = activate(gate, None, NAME)
        hidden = tl.where(gate > GATE_LIMIT, GATE_LIMIT, gate) * up
    else:
        hidden = activate(tl.where(gate > GATE_LIMIT, GATE_LIMIT, gate), up, NAME)
    return hidden
