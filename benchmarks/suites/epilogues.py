"""What a residual or an FP8 result adds to a dense GEMM's time, beside the bytes that it moves."""

import torch
from torch import Tensor

import qgemm
from contest import Contest
from problems import BYTES_PER_MICROSECOND, Gemm, gaussian, least_microseconds
from qgemm._cli import timing

PLAIN = "plain"  # the same GEMM with a bfloat16 result and no residual


def residual(m: int, n: int, k: int) -> Contest:
    gemm = Gemm.draw("fp8", m, n, k)
    product = gemm.a.dequantize() @ gemm.weight.dequantize().t()
    addend = gaussian(m, n) * k**0.5
    addends = [addend.clone() for _ in range(min(len(gemm.copies), timing.copies_for(addend)))]

    def fused(copy: int) -> Tensor:
        given = addends[copy % len(addends)]
        return qgemm.scaled_mm(*gemm.operands(copy), residual=given, out=gemm.out)

    return Contest(
        f"{m}x{n}x{k}",
        least_microseconds(2 * m * n * k, m * k + n * k + 4 * m * n),
        {"qgemm": fused, PLAIN: gemm.run},
        product + addend,
        len(gemm.copies),
        out=gemm.out,
        decoders={PLAIN: lambda result: result + addend},
        allowances={PLAIN: addend.nbytes / BYTES_PER_MICROSECOND},
    )


def fp8_result(m: int, n: int, k: int) -> Contest:
    """It writes fewer bytes than the plain GEMM, so it is allowed no more time."""
    gemm = Gemm.draw("fp8", m, n, k)
    product = gemm.a.dequantize() @ gemm.weight.dequantize().t()
    out = torch.empty_like(gemm.out, dtype=torch.float8_e4m3fn)
    scale = product.abs().max() / torch.finfo(out.dtype).max

    def fused(copy: int) -> Tensor:
        return qgemm.scaled_mm(*gemm.operands(copy), out=out, out_scale=scale)

    return Contest(
        f"{m}x{n}x{k}",
        least_microseconds(2 * m * n * k, m * k + n * k + m * n),
        {"qgemm": fused, PLAIN: gemm.run},
        product,
        len(gemm.copies),
        tolerance=0.04,  # E4M3's rounding is 0.027 of a Gaussian's norm
        decoders={"qgemm": lambda result: result.float() * scale},
    )
