"""Scaled products on the native kernels."""

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.hopper import layouts

# As `Activation` in csrc/epilogue/arithmetic.h numbers them.
_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}


def scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    azp_adj: Tensor | None,
    azp: Tensor | None,
    activation: str | None,
    fast_accum: bool,
) -> None:
    """The native op tells block scales from vectors by their shapes, so this serves both."""
    m, n = out.shape
    if not a.shape[1]:  # TMA cannot describe an empty axis, and one column of zeros sums the same
        a, b = a.new_zeros(m, 1), b.new_zeros(1, n)
        if a_scales.dim() == 2:
            a_scales = b_scales = a_scales.new_ones(1)
    target = layouts.writable(out)
    a, b = layouts.for_tma(a, k_axis=1), layouts.for_tma(b, k_axis=0)
    torch.ops.qgemm_hopper.scaled_mm.default(
        target, a, b, a_scales, b_scales, bias, azp_adj, azp, _ACTIVATIONS[activation], fast_accum
    )
    if _trace.active():
        _trace.kernel(torch.ops.qgemm_hopper.last_plan())
    if target is not out:
        out.copy_(target)


def block_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    scaled_mm(out, a, b, a_scales, b_scales, bias, None, None, activation, False)
