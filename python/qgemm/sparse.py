"""Weights with 2:4 sparsity, for `torch.ops.qgemm.cutlass_scaled_sparse_mm`."""

import torch
from torch import Tensor

from qgemm._core import checks, limits, sparsity
from qgemm._core.sizes import strips
from qgemm._ops import marked, refusal, stored

__all__ = ["compress", "decompress", "prune"]


def prune(weight: Tensor) -> Tensor:
    """A copy of `weight` [..., K] that keeps the two largest magnitudes of each four along K.

    The others become zero. Of equal magnitudes the earlier stays, and a NaN counts as infinite.
    """
    checks.tensor("weight", weight)
    checks.dtype("weight", weight, (*checks.FLOATS, *checks.CODES))
    if not weight.dim() or weight.shape[-1] % sparsity.GROUP:
        raise checks.bad_shape("weight", weight, "shape (..., K), where K is a multiple of 4")
    limits.matrix("weight", weight.shape)
    return _refusing(sparsity.prune(weight), refusal("prune", {"weight": weight}))


def compress(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`bt_nzs` [N, K/2] and `bt_meta`, from FP8, INT8, fp16 or bf16 values [N, K].

    Each four along K must have at most two non-zeros. The check of that waits for the device.
    """
    checks.tensor("weight", weight)
    sparsity.check_weight("weight", weight)
    for rows in strips(0 if weight.is_meta else len(weight), weight.shape[1]):
        counts = sparsity.groups(sparsity.is_nonzero(weight[rows])).sum(2, dtype=torch.uint8)
        if (counts > 2).any():
            row, group = divmod(int((counts > 2).byte().argmax()), counts.shape[1])
            start = group * sparsity.GROUP
            raise ValueError(
                f"weight[{rows.start + row}, {start}:{start + sparsity.GROUP}] has "
                f"{int(counts[row, group])} non-zeros. Each four along K must have at most two, "
                "as after qgemm.sparse.prune."
            )
    bt_nzs, bt_meta = torch.ops.qgemm.cutlass_sparse_compress(stored(weight))
    is_tracked = weight.requires_grad and torch.is_grad_enabled()
    return marked("compress", bt_nzs) if is_tracked else bt_nzs, bt_meta


def decompress(bt_nzs: Tensor, bt_meta: Tensor) -> Tensor:
    """The weight [N, K] that `compress` made these of."""
    checks.tensor("bt_nzs", bt_nzs)
    checks.tensor("bt_meta", bt_meta)
    size = sparsity.compressed_size(bt_nzs, bt_meta)
    checks.same_device("bt_meta", bt_meta, "bt_nzs", bt_nzs)
    sparsity.check_positions("bt_meta", bt_meta, *size)
    weight = sparsity.decompress(bt_nzs.detach(), bt_meta)
    return _refusing(weight, refusal("decompress", {"bt_nzs": bt_nzs}))


def _refusing(result: Tensor, refused: Tensor | None) -> Tensor:
    return result if refused is None else (result.float() + refused).to(result.dtype)
