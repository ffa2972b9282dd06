"""The operands that the benchmarks multiply."""

from dataclasses import dataclass

import torch
from torch import Tensor

import qgemm
from qgemm import _timing

# The most that an H100 SXM was seen to do: a device copy, and cuBLASLt's best FP8 product.
BYTES_PER_MICROSECOND = 3.0e6
OPERATIONS_PER_MICROSECOND = 1.55e9


def floor_microseconds(m: int, n: int, k: int) -> float:
    traffic = m * k + n * k + 2 * m * n
    return max(2 * m * n * k / OPERATIONS_PER_MICROSECOND, traffic / BYTES_PER_MICROSECOND)


@dataclass
class Product:
    """Quantized Gaussian operands. Real data matters: a card draws less power on zeros."""

    x: Tensor
    a: qgemm.QuantizedTensor
    weight: qgemm.QuantizedTensor
    a_scales: Tensor
    b_scales: Tensor
    copies: list[Tensor]  # of the weight's codes, as [K, N]
    out: Tensor

    @classmethod
    def draw(cls, kind: str, m: int, n: int, k: int) -> "Product":
        x, floats = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        if kind == "block":
            a = qgemm.quantize(x, "fp8_block")
            weight = qgemm.quantize(floats, "fp8_block", block=(128, 128))
        else:
            format, axis = kind.removesuffix("_tensor"), None if kind == "fp8_tensor" else -1
            a, weight = (qgemm.quantize(side, format, axis=axis) for side in (x, floats))
        a_scales = a.scales.t().contiguous().t() if kind == "block" else a.scales
        copies = [weight.data.clone().t() for _ in range(_timing.copies_for(weight.data))]
        return cls(x, a, weight, a_scales, weight.scales.t(), copies, x.new_empty(m, n))

    def operands(self, copy: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.a.data, self.copies[copy], self.a_scales, self.b_scales

    def run(self, copy: int) -> Tensor:
        torch.ops.qgemm.cutlass_scaled_mm(self.out, *self.operands(copy))
        return self.out
