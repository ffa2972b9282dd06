"""Quantizes a layer's weight, which is done once, and so may take longer for a smaller error."""

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core import sparsity
from qgemm._core.formats import Format, Scheme
from qgemm._core.sizes import strips
from qgemm._ops.quantize import quantize, quantize_rows

_WORKING_COPIES = 4  # of a strip of weights in float32, while two roundings are compared


def quantize_weight(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The codes and scales of a matrix. Sparse codes are pruned, but not yet compressed."""
    format = scheme.weight
    if format.sparse:
        weight = sparsity.prune(functional.pad(weight, (0, -weight.shape[-1] % sparsity.GROUP)))
    quantized = quantize_rows(weight.detach(), format, "up", False)
    codes, scales = quantized.data, quantized.grid(quantized.scales)
    assert scales is not None
    if format.is_mx and format.element.bits == 4:
        for rows in strips(len(weight), _WORKING_COPIES * weight.shape[1]):
            _clip_where_nearer(format, weight[rows], codes[rows], scales[rows])
    return codes, scales


def _clip_where_nearer(format: Format, x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Give each MX block the scale of rounding "floor" if its squared error is then less.

    With four bits, steps of half the size are often worth clipping the largest value.
    """
    assert format.block is not None
    k, length = x.shape[1], format.block[1]
    floor = quantize(x, format.name, rounding="floor")
    squares = (floor.dequantize() - x).square() - (format.dequantize(codes, scales, k) - x).square()
    nearer = functional.pad(squares, (0, -k % length)).view(*scales.shape, length).sum(2) < 0
    scales.copy_(torch.where(nearer, floor.scales, scales))
    nearer = nearer.repeat_interleave(format.width(length), 1)[:, : codes.shape[1]]
    codes.copy_(torch.where(nearer, floor.data, codes))
