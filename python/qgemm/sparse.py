"""Weights with 2:4 sparsity, for `torch.ops.qgemm.cutlass_scaled_sparse_mm`."""

import torch
from torch import Tensor

from qgemm._backends import sparsity
from qgemm._backends.reference.strips import strips
from qgemm._ops import checks, limits
from qgemm._ops.sparse import check_weight, compressed_size

__all__ = ["compress", "decompress", "prune"]


def prune(weight: Tensor) -> Tensor:
    """A copy of `weight` [..., K] that keeps the two largest magnitudes of each four along K.

    The others become zero. Of equal magnitudes the earlier stays, and a NaN counts as infinite.
    """
    checks.tensor("weight", weight)
    checks.dtype("weight", weight, (*checks.FLOATS, *checks.CODES))
    if not weight.dim() or weight.shape[-1] % sparsity.GROUP:
        raise checks.bad_shape("weight", weight, "shape (..., K), where K is a multiple of 4")
    shape = limits.matrix("weight", weight.shape)
    pruned = weight.detach().clone(memory_format=torch.contiguous_format)
    matrix = pruned.view(shape)
    for rows in strips(*matrix.shape):
        sizes = sparsity.groups(matrix[rows].float().abs().nan_to_num_(torch.inf, torch.inf))
        beaten = torch.zeros_like(sizes, dtype=torch.uint8)
        for place in range(sparsity.GROUP):
            rival = sizes[..., place, None]
            beaten[..., :place] += rival > sizes[..., :place]
            beaten[..., place + 1 :] += rival >= sizes[..., place + 1 :]
        sparsity.bits(matrix)[rows].masked_fill_(beaten.flatten(1) >= 2, 0)
    return pruned


def compress(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`bt_nzs` [N, K/2] and `bt_meta`, from FP8, INT8, fp16 or bf16 values [N, K].

    Each four along K must have at most two non-zeros. The check of that waits for the device.
    """
    checks.tensor("weight", weight)
    check_weight("weight", weight)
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
    bt_nzs, bt_meta = torch.ops.qgemm.cutlass_sparse_compress(weight.detach())
    return bt_nzs, bt_meta


def decompress(bt_nzs: Tensor, bt_meta: Tensor) -> Tensor:
    """The weight [N, K] that `compress` made these of."""
    checks.tensor("bt_nzs", bt_nzs)
    checks.tensor("bt_meta", bt_meta)
    compressed_size(bt_nzs, bt_meta)
    checks.same_device("bt_meta", bt_meta, "bt_nzs", bt_nzs)
    return sparsity.decompress(bt_nzs.detach(), bt_meta)
