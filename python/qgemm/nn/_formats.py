"""The formats that a layer can take."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import qgemm
from qgemm import sparse
from qgemm._core import checks
from qgemm._core.formats import BLOCK, E2M1, MX_BLOCK
from qgemm._core.sizes import ceil_div, strips
from qgemm._core.sparsity import GROUP

_WORKING_COPIES = 4  # of a strip of weights in float32, while two roundings are compared


class LayerFormat(NamedTuple):
    codes: str  # the format that `qgemm.quantize` is asked for
    dtype: torch.dtype
    block: tuple[int, int] | None = None  # what shares a float32 scale; None is a channel
    asymmetric: bool = False  # whether each token gets a zero point
    mx: bool = False  # whether scales are MX's, and activations stay 16-bit
    sparse: bool = False  # whether the codes are 2:4, and compressed

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.mx else torch.float32

    def scale_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        if self.mx:
            return out_features, ceil_div(in_features, MX_BLOCK)
        if self.block is None:
            return out_features, 1
        return ceil_div(out_features, self.block[0]), ceil_div(in_features, self.block[1])

    def width(self, in_features: int) -> int:
        """How many elements a row of the codes has."""
        if self.sparse:
            return 2 * ceil_div(in_features, GROUP)
        return ceil_div(in_features, 2) if self.dtype == E2M1.dtype else in_features

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of a matrix. Sparse codes are pruned, but not yet compressed."""
        if self.sparse:
            weight = sparse.prune(whole_groups(weight))
        quantized = qgemm.quantize(weight, self.codes, block=self.block)
        if self.dtype == E2M1.dtype:
            _saturate_where_nearer(quantized, weight)
        return quantized.data, quantized.scales

    def state(self, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """The state dict of a layer that has them, but for its bias."""
        if not self.sparse:
            return {"weight": codes, "weight_scale": scales}
        kept, meta = sparse.compress(whole_groups(codes))
        return {"weight": kept, "weight_meta": meta, "weight_scale": scales}


FORMATS = {
    "fp8": LayerFormat("fp8", torch.float8_e4m3fn),
    "int8": LayerFormat("int8", torch.int8),
    "int8_azp": LayerFormat("int8", torch.int8, asymmetric=True),
    "fp8_block": LayerFormat("fp8_block", torch.float8_e4m3fn, block=(BLOCK, BLOCK)),
    "mxfp8_e4m3": LayerFormat("mxfp8_e4m3", torch.float8_e4m3fn, mx=True),
    "mxfp4": LayerFormat("mxfp4", E2M1.dtype, mx=True),
    "fp8_sparse": LayerFormat("fp8", torch.float8_e4m3fn, sparse=True),
    "int8_sparse": LayerFormat("int8", torch.int8, sparse=True),
}


def layer_format(name: str) -> LayerFormat:
    checks.one_of("format", name, tuple(FORMATS))
    return FORMATS[name]


def experts_format(name: str) -> str:
    """The nearest format that `fused_moe` has. It lacks zero points, sparsity and MXFP8."""
    return "fp8" if name == "mxfp8_e4m3" else layer_format(name).codes


def whole_groups(matrix: Tensor) -> Tensor:
    """`matrix`, with columns of zeros up to the end of its last group of four."""
    spare = -matrix.shape[-1] % GROUP
    return functional.pad(matrix, (0, spare)) if spare else matrix


def _saturate_where_nearer(quantized: "qgemm.QuantizedTensor", weight: Tensor) -> None:
    """Give each MXFP4 block the scale of rounding "floor" if its squared error is then less.

    With four bits, steps of half the size are often worth clipping the largest value.
    """
    k = weight.shape[1]
    for rows in strips(len(weight), _WORKING_COPIES * k):
        x, codes, scales = weight[rows], quantized.data[rows], quantized.scales[rows]
        up = qgemm.QuantizedTensor(codes, scales, "mxfp4", -1, x.shape)
        floor = qgemm.quantize(x, "mxfp4", rounding="floor")
        squares = (floor.dequantize() - x).square() - (up.dequantize() - x).square()
        blocks = functional.pad(squares, (0, -k % MX_BLOCK)).view(*scales.shape, MX_BLOCK)
        nearer = blocks.sum(2) < 0
        scales.copy_(torch.where(nearer, floor.scales, scales))
        nearer = nearer.repeat_interleave(MX_BLOCK // 2, 1)[:, : codes.shape[1]]
        codes.copy_(torch.where(nearer, floor.data, codes))
