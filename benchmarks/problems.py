"""The operands that the benchmarks multiply."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import qgemm
from qgemm._cli import timing
from qgemm._core.formats import SQUARE_BLOCK

DEVICE = "cuda"
DENSE_SUITES = ("fp8", "fp8_tensor", "int8", "block", "linear")

# The most that an H100 SXM was seen to do: a device copy, and cuBLASLt's best GEMMs.
BYTES_PER_MICROSECOND = 3.0e6
OPERATIONS_PER_MICROSECOND = {8: 1.55e9, 16: 0.8e9}  # by the operands' bits


def least_microseconds(operations: float, traffic: float, bits: int = 8) -> float:
    return max(operations / OPERATIONS_PER_MICROSECOND[bits], traffic / BYTES_PER_MICROSECOND)


def floor_microseconds(m: int, n: int, k: int) -> float:
    return least_microseconds(2 * m * n * k, m * k + n * k + 2 * m * n)


def gaussian(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def copy_moving(traffic: float) -> Callable[[int], Tensor]:
    """A copy that moves `traffic` bytes in all. Whole cache lines: an odd size is slower."""
    source = gaussian(int(traffic) // 256 * 64)
    target = torch.empty_like(source)
    return lambda _: target.copy_(source)


@dataclass
class Gemm:
    """Quantized Gaussian operands. Real data matters: a card draws less power on zeros."""

    x: Tensor
    a: qgemm.QuantizedTensor
    weight: qgemm.QuantizedTensor
    a_scales: Tensor
    b_scales: Tensor
    copies: list[Tensor]  # of the weight's codes, as [K, N]
    out: Tensor

    @classmethod
    def draw(cls, kind: str, m: int, n: int, k: int) -> "Gemm":
        x, floats = gaussian(m, k), gaussian(n, k)
        if kind == "block":
            a = qgemm.quantize(x, "fp8_block")
            weight = qgemm.quantize(floats, "fp8_block", block=SQUARE_BLOCK)
        else:
            format, axis = kind.removesuffix("_tensor"), None if kind == "fp8_tensor" else -1
            a, weight = (qgemm.quantize(side, format, axis=axis) for side in (x, floats))
        a_scales = a.scales.t().contiguous().t() if kind == "block" else a.scales
        copies = [weight.data.clone().t() for _ in range(timing.copies_for(weight.data))]
        return cls(x, a, weight, a_scales, weight.scales.t(), copies, x.new_empty(m, n))

    def operands(self, copy: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.a.data, self.copies[copy], self.a_scales, self.b_scales

    def run(self, copy: int) -> Tensor:
        torch.ops.qgemm.cutlass_scaled_mm(self.out, *self.operands(copy))
        return self.out
