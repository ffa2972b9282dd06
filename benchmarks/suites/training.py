"""The quantizers beside a copy of as many bytes, and a layer's three GEMMs beside bf16's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import problems
import qgemm
from contest import COPY, Contest, Runs
from problems import copy_moving, gaussian, least_microseconds
from qgemm import training
from qgemm._core.formats import BLOCK, FORMATS
from suites import experts

WIDTH = 8192
# Of the norm. A rounding is at most 2^-4 / sqrt(3) in E4M3, twice that in E5M2, and four times in
# E2M1; a GEMM has two.
CODE_TOLERANCE, FP4_TOLERANCE, LAYER_TOLERANCE = 0.04, 0.15, 0.085
SAMPLE = 2**22  # elements of each result that are checked


def quantizer(dual: bool, mebibytes: float, format: str, height: int | None = None) -> Contest:
    """The copy moves `x` once and each result once, even where the scales need a pass first."""
    x = gaussian(int(mebibytes * 2**20) // (2 * WIDTH), WIDTH)
    block = None if height is None else (height, BLOCK)

    def run(_: int) -> Sequence[qgemm.QuantizedTensor]:
        if dual:
            return qgemm.quantize_dual(x, format, block=block)
        return (qgemm.quantize(x, format, block=block),)

    def decoded(results: Sequence[qgemm.QuantizedTensor]) -> Tensor:
        return _sample([each.dequantize() for each in results])

    traffic = x.nbytes + sum(each.data.nbytes + each.scales.nbytes for each in run(0))
    runs: Runs = {"qgemm": run, COPY: copy_moving(traffic)}
    label, expected = f"{format} {block or ''}".strip(), _sample([x] * (1 + dual))
    tolerance = FP4_TOLERANCE if FORMATS[format].element.bits == 4 else CODE_TOLERANCE
    floor = least_microseconds(0, traffic)
    return Contest(label, floor, runs, expected, 1, tolerance, decoders={"qgemm": decoded})


def linear(format: str, tokens: int, n: int, k: int) -> Contest:
    plain = nn.Linear(k, n, bias=False, device=problems.DEVICE, dtype=torch.bfloat16)
    label = f"{tokens}x{n}x{k}"
    return _steps(label, format, tokens, plain.weight, training.convert(plain), plain)


def grouped(format: str, tokens: int, count: int, topk: int, n: int, k: int) -> Contest:
    """Each token picks `topk` experts, so the GEMMs have `tokens * topk` rows."""
    layer = training.GroupedLinear(
        count, k, n, bias=False, device=problems.DEVICE, dtype=torch.bfloat16
    )
    counts = experts.choices(tokens, count, topk, False).flatten().bincount(minlength=count)
    ends = counts.cumsum(0).int()

    def peer(x: Tensor) -> Tensor:
        return torch._grouped_mm(x, layer.weight.mT, ends)

    label = f"{tokens * topk}x{n}x{k} in {count}"
    return _steps(label, format, tokens * topk, layer.weight, lambda x: layer(x, counts), peer)


def _steps(
    label: str,
    format: str,
    rows: int,
    weight: Tensor,
    layer: Callable[[Tensor], Tensor],
    peer: Callable[[Tensor], Tensor],
) -> Contest:
    """Forward and backward, from 16-bit tensors to y, dx and dw, with all their quantizing."""
    (n, k), recipe = weight.shape[-2:], training.Recipe(format)
    x, dy = gaussian(rows, k).requires_grad_(), gaussian(rows, n)

    def step(forward: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        with training.autocast(recipe):
            y = forward(x)
            return y.detach(), *torch.autograd.grad(y, (x, weight), dy)

    sizes = [_sample([each]).norm() for each in step(peer)]

    def decoded(results: Sequence[Tensor]) -> Tensor:
        return torch.cat([_sample([r]) / size for r, size in zip(results, sizes, strict=True)])

    runs: Runs = {"qgemm": lambda _: step(layer), "torch": lambda _: step(peer)}
    floor, expected = least_microseconds(6 * rows * n * k, 0), decoded(step(peer))
    return Contest(
        label, floor, runs, expected, 1, LAYER_TOLERANCE, decoders=dict.fromkeys(runs, decoded)
    )


def _sample(results: Sequence[Tensor]) -> Tensor:
    """Elements from all over each result. The step is odd, so that it meets every column."""
    return torch.cat([each.flatten()[:: each.numel() // SAMPLE | 1].float() for each in results])
