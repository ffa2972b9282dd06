"""`_core.sources.Gate`, for a tile that is about to be quantized."""

import math

import triton
import triton.language as tl

from qgemm._core.epilogue import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE


@triton.jit
def _sigmoid(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The quantizer is short of instructions, and most of `tl.sigmoid`'s are for denormals."""
    if PTX:
        CODE: tl.constexpr = (
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        )
        share = tl.inline_asm_elementwise(
            CODE, "=r,r", [x * -1.4426950408889634], tl.float32, True, 1
        )
    else:
        share = tl.sigmoid(x)
    return share


@triton.jit
def _activation(
    gate: tl.tensor,
    NAME: tl.constexpr,
    PTX: tl.constexpr,
    LIMIT: tl.constexpr = SWIGLU_OAI_LIMIT,
    SLOPE: tl.constexpr = SWIGLU_OAI_SLOPE,
) -> tuple[tl.tensor, tl.tensor]:
    """Its value and its derivative. Each is `gate` times a share that rises from 0 to 1."""
    if NAME == "gelu":
        share = 0.5 * (1 + tl.erf(gate * 0.5**0.5))
        active, slope = (
            gate * share,
            share + gate * tl.exp(-0.5 * gate * gate) * (2 * math.pi) ** -0.5,
        )
    elif NAME == "gelu_tanh":
        RATE: tl.constexpr = 2 * (2 / math.pi) ** 0.5
        cubic = 0.044715 * RATE * gate * gate
        share = _sigmoid(gate * (RATE + cubic), PTX)
        active = gate * share
        slope = share + (active - active * share) * (RATE + 3 * cubic)
    elif NAME == "swiglu_oai":
        bounded = tl.where(gate > LIMIT, LIMIT, gate)
        share = _sigmoid(bounded * SLOPE, PTX)
        active = bounded * share
        slope = tl.where(gate > LIMIT, 0.0, share + (active - active * share) * SLOPE)
    else:
        tl.static_assert(NAME == "silu", "this activation has no derivative here")
        share = _sigmoid(gate, PTX)
        active = gate * share
        slope = share + (active - active * share)
    return active, slope


@triton.jit
def _load(starts: tl.tensor, right: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(starts + columns.to(tl.int64) * right, mask=inside, other=0.0)


@triton.jit
def gate_tile(
    starts: tl.tensor,
    x_right: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    left: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    units: tl.tensor,
    NAME: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PTX: tl.constexpr,
    COLUMNS: tl.constexpr,
    LIMIT: tl.constexpr = SWIGLU_OAI_LIMIT,
) -> tuple[tl.tensor, tl.tensor]:
    """COLUMNS values from `left` on, of the int64 `rows` of x, which lie at `starts`.

    Then, with a `grad`, what they add to the gradient of each row's weight.
    """
    if INTERLEAVED:
        UNITS: tl.constexpr = COLUMNS if grad is None else COLUMNS // 2
        first = left if grad is None else left // 2
        unit, channel = (
            first + tl.arange(0, UNITS)[None, :],
            2 * first + tl.arange(0, 2 * UNITS)[None, :],
        )
        pairs = _load(starts, x_right, channel, in_rows & (channel < 2 * units))
        gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], UNITS, 2)))
    else:
        unit = left + tl.arange(0, COLUMNS)[None, :]
        is_gate = unit < units
        if grad is not None:
            unit -= tl.where(is_gate, 0, units)
        gate = _load(starts, x_right, unit, in_rows & (unit < units))
        up = _load(starts, x_right, units + unit, in_rows & (unit < units))
    if grad is not None:
        given = _load(grad + rows * units, 1, unit, in_rows & (unit < units))
    weight = tl.load(weights + rows, mask=in_rows, other=0.0)

    active, slope = _activation(gate.to(tl.float32), NAME, PTX)
    up, by_up = up.to(tl.float32), active
    if NAME == "swiglu_oai":
        by_up = tl.where(tl.abs(up) > LIMIT, 0.0, active)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    if grad is None:
        values, dots = active * up * weight, weight
    else:
        given = given.to(tl.float32)
        dots = tl.sum(active * up * given, 1)[:, None]
        given *= weight
        if INTERLEAVED:
            values = tl.reshape(tl.join(slope * up * given, by_up * given), pairs.shape)
        else:  # each unit is met twice
            values, dots = tl.where(is_gate, slope * up, by_up) * given, 0.5 * dots
    if PTX and gate.dtype == tl.bfloat16:
        # Rounded one by one, they would stay in a register each.
        CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        rounded = tl.inline_asm_elementwise(CODE, "=r,r,r", [values], tl.bfloat16, True, 2)
    else:
        rounded = values.to(gate.dtype)
    return rounded, dots
