"""The formula of each of `_core.epilogue.ACTIVATIONS`, for dense and gated epilogues alike."""

import math

import triton
import triton.language as tl

from qgemm._core.epilogue import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE


@triton.jit
def activate(
    x: tl.tensor,
    up: tl.tensor,
    NAME: tl.constexpr,
    LIMIT: tl.constexpr = SWIGLU_OAI_LIMIT,
    SLOPE: tl.constexpr = SWIGLU_OAI_SLOPE,
) -> tl.tensor:
    """The activation of `x`, times `up` unless that is None.

    Bounds are written with `where`, since `maximum` and `minimum` would hide a NaN.
    """
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid((x + 0.044715 * x * x * x) * 2 * (2 / math.pi) ** 0.5)
    elif NAME == "swiglu_oai":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x * tl.sigmoid(x * SLOPE)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    else:
        tl.static_assert(NAME is None, "this activation has no formula here")
    return x if up is None else x * up
