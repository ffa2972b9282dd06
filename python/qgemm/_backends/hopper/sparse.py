"""Products with 2:4 weights, on the sparse tensor cores."""

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.hopper import layouts, portable
from qgemm._backends.protocol import ALIGNMENT


def sparse_mm(
    out: Tensor,
    a: Tensor,
    kept: Tensor,
    meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    if torch.float8_e5m2 in (a.dtype, kept.dtype) or not a.shape[1]:
        backend = portable.backend("the native sparse kernels take neither E5M2 nor K = 0")
        backend.sparse_mm(out, a, kept, meta, a_scales, b_scales, bias)
        return
    target = layouts.writable(out)
    a, kept = layouts.for_tma(a, k_axis=1), layouts.for_tma(kept, k_axis=1)
    if not meta.is_contiguous() or meta.data_ptr() % ALIGNMENT:
        meta = meta.clone(memory_format=torch.contiguous_format)
    torch.ops.qgemm_hopper.sparse_mm.default(target, a, kept, meta, a_scales, b_scales, bias)
    if _trace.active():
        _trace.kernel(torch.ops.qgemm_hopper.last_plan())
    if target is not out:
        out.copy_(target)
