"""Device functions for the arithmetic after the product, as in docs/epilogues.md."""

import math

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_SQRT_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def load_vector(
    vector: tl.tensor, stride: tl.tensor, indices: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Elements of a vector. With a stride of 0, one element serves every index."""
    return tl.load(vector + indices * stride, mask=indices < size, other=0)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # `maximum` would hide a NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * _SQRT_HALF))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid((x + 0.044715 * x * x * x) * 2 * _SQRT_2_OVER_PI)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    return x
