"""`_core.sources.Gate`, for a tile that is about to be quantized."""

import math

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.activations import activate
from qgemm._core.epilogue import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE


@triton.jit
def _gradients(
    gate: tl.tensor,
    up: tl.tensor,
    NAME: tl.constexpr,
    LIMIT: tl.constexpr = SWIGLU_OAI_LIMIT,
    SLOPE: tl.constexpr = SWIGLU_OAI_SLOPE,
) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of `activate`, by `gate` and by `up`."""
    if NAME == "gelu":
        share = 0.5 * (1 + tl.erf(gate * 0.5**0.5))
        slope = share + gate * tl.exp(-0.5 * gate * gate) * (2 * math.pi) ** -0.5
    else:  # gate * sigmoid(u), where u rises at this rate
        if NAME == "gelu_tanh":
            share = tl.sigmoid((gate + 0.044715 * gate * gate * gate) * 2 * (2 / math.pi) ** 0.5)
            rate = (1 + 3 * 0.044715 * gate * gate) * 2 * (2 / math.pi) ** 0.5
        elif NAME == "swiglu_oai":
            share, rate = tl.sigmoid(tl.where(gate > LIMIT, LIMIT, gate) * SLOPE), SLOPE
        else:
            tl.static_assert(NAME == "silu", "this activation has no derivative here")
            share, rate = tl.sigmoid(gate), 1.0
        slope = share + share * (1 - share) * gate * rate
    if NAME == "swiglu_oai":
        factor = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        by_gate = tl.where(gate > LIMIT, 0.0, slope * factor)
        by_up = tl.where(tl.abs(up) > LIMIT, 0.0, tl.where(gate > LIMIT, LIMIT, gate) * share)
    else:
        by_gate, by_up = slope * up, gate * share
    return by_gate, by_up


@triton.jit
def gate_tile(
    starts: tl.tensor,
    x_right: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_rows: tl.tensor,
    k: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    units: tl.tensor,
    NAME: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The float32 values at int64 `rows` and at `columns` of `k`, from x's rows at `starts`.

    Then, with a `grad`, what its gate channels add to the gradient of each row's weight.
    """
    if grad is None:
        unit = columns
    elif INTERLEAVED:
        unit, is_gate = columns // 2, columns % 2 == 0
    else:
        is_gate = columns < units
        unit = columns - tl.where(is_gate, 0, units)
    inside, unit = in_rows & (columns < k), unit.to(tl.int64)
    gates = starts + (2 * unit if INTERLEAVED else unit) * x_right
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    to_up = x_right if INTERLEAVED else tl.cast(units, tl.int64) * x_right
    up = tl.load(gates + to_up, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weights + rows, mask=in_rows, other=0.0)
    if grad is None:
        values, dots = activate(gate, up, NAME) * weight, weight
    else:
        given = tl.load(grad + rows * units + unit, mask=inside, other=0.0).to(tl.float32)
        by_gate, by_up = _gradients(gate, up, NAME)
        values = tl.where(is_gate, by_gate, by_up) * (given * weight)
        dots = tl.sum(tl.where(is_gate, activate(gate, up, NAME) * given, 0.0), 1)[:, None]
    # A weight that is not finite must not reach the padding.
    return tl.where(columns < k, values, 0.0), dots
