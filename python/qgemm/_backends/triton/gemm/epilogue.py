"""The arithmetic after the product, as in docs/epilogues.md."""

import math
from collections.abc import Iterator, Sequence

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE

# The parameters of `finish`, in order. No kernel is specialised on them.
VECTORS = ["a_scales", "b_scales", "bias", "azp_adj", "azp"]
VECTOR_STRIDES = [f"{name}_stride" for name in VECTORS]

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_SQRT_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
_LIMIT = tl.constexpr(SWIGLU_OAI_LIMIT)
_SLOPE = tl.constexpr(SWIGLU_OAI_SLOPE)


def with_strides(vectors: Sequence[Tensor | None]) -> Iterator[Tensor | int | None]:
    """Each vector and its stride, which is 0 if one element serves every index."""
    for vector in vectors:
        yield vector
        yield 0 if vector is None or len(vector) == 1 else vector.stride(0)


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


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "swiglu_oai":
        # `minimum` would hide a NaN.
        gate = tl.where(gate > _LIMIT, _LIMIT, gate)
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up))
        hidden = gate * tl.sigmoid(gate * _SLOPE) * (up + 1)
    else:
        hidden = activate(gate, ACTIVATION) * up
    return hidden


@triton.jit
def finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    azp_adj: tl.tensor,
    azp_adj_stride: tl.tensor,
    azp: tl.tensor,
    azp_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """The epilogue. Any vector may be None, but the two scales only together."""
    if azp_adj is not None:
        correction = load_vector(azp_adj, azp_adj_stride, columns, n)[None, :]
        if azp is not None:
            correction = correction * load_vector(azp, azp_stride, rows, m)[:, None]
        total -= correction
    values = total.to(tl.float32)
    if a_scales is not None:
        values *= load_vector(b_scales, b_scales_stride, columns, n)[None, :]
        values *= load_vector(a_scales, a_scales_stride, rows, m)[:, None]
    if bias is not None:
        values += load_vector(bias, bias_stride, columns, n).to(tl.float32)[None, :]
    return activate(values, ACTIVATION)
