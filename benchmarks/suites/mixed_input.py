"""`linear` and `fused_moe` on prepacked weights, from bf16 tokens."""

import copy
import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import CONTEXT, Contest, Runs, deferred, installed
from problems import gaussian, least_microseconds
from qgemm._cli import timing
from suites import experts, humming_peer, moe_peers
from suites import mixed_input_peers as peers

# Of the norm. FP8 tokens bring an E4M3 rounding of at most 2^-4 / sqrt(3), and so may weights.
FP8_TOLERANCE = 0.06


def gemm(
    format: str, activations: str, m: int, n: int, k: int, group: int | None = None
) -> Contest:
    """Beside the kernels that take the same codes. bf16 weights are shown, but are no peer."""
    x, block = gaussian(m, k), None if group is None else (1, group)
    weight = qgemm.quantize(gaussian(n, k) * k**-0.5, format, block=block)
    contest = _contest(x, weight, activations, CONTEXT)
    for name, prepare in peers.DENSE[format, activations].items():
        if x.is_cuda and (name == "torch" or installed("vllm")):
            contest.runs[name] = deferred(_in_copies, contest.copies, prepare, x, weight)
    if format in ("int4", "nvfp4"):
        contest.runs |= humming_peer.linear_runs(x, weight, activations, contest.copies)
    return contest


def beside_bf16(format: str, m: int, n: int, k: int) -> Contest:
    weight = qgemm.quantize(gaussian(n, k) * k**-0.5, format)
    return _contest(gaussian(m, k), weight, "16bit", "torch")


def _contest(x: Tensor, weight: qgemm.QuantizedTensor, activations: str, bf16: str) -> Contest:
    (m, k), n, count = x.shape, weight.shape[0], timing.copies_for(weight.data)
    packed = [qgemm.prepack(copy.deepcopy(weight), activations=activations) for _ in range(count)]
    wide = [weight.dequantize(x.dtype).t() for _ in range(count)]
    runs: Runs = {"qgemm": lambda i: qgemm.linear(x, packed[i]), bf16: lambda i: x @ wide[i]}
    traffic = weight.data.nbytes + weight.scales.nbytes + x.nbytes + 2 * m * n
    bits, tolerance = (8, FP8_TOLERANCE) if activations == "fp8" else (16, Contest.tolerance)
    floor, expected = (
        least_microseconds(2 * m * n * k, traffic, bits),
        x.float() @ weight.dequantize().t(),
    )
    return Contest(f"{m}x{n}x{k} {weight.format}", floor, runs, expected, count, tolerance)


def _in_copies(count: int, prepare: Callable[..., Any], *inputs: Any) -> Callable[[int], Any]:
    calls = [prepare(*inputs) for _ in range(count)]
    return lambda i: calls[i]()


def layer(tokens: int, count: int, topk: int, hidden: int, inner: int, *, skewed: bool) -> Contest:
    w13 = experts.stack("w4a16", count, 2 * inner, hidden)
    w2 = experts.stack("w4a16", count, hidden, inner)
    routings, packed = experts.routings(tokens, topk, w13, skewed), (w13.prepack(), w2.prepack())
    x, weights = gaussian(tokens, hidden), gaussian(tokens, topk, dtype=torch.float32).softmax(1)
    runs: Runs = {"qgemm": lambda i: qgemm.fused_moe(x, *packed, None, None, weights, routings[i])}
    if installed("vllm"):
        marlin = functools.cache(lambda: peers.marlin_layer(x, w13.each, w2.each, weights))
        runs["Marlin"] = lambda i: marlin()(routings[i])
        runs |= moe_peers.humming_runs(experts.Layer(x, w13, w2, weights, routings), "16bit")

    used = fmean(len(ids.unique()) for ids in routings) / count
    traffic = used * sum(each.codes.nbytes + each.scales.nbytes for each in (w13, w2))
    floor = least_microseconds(6 * tokens * topk * hidden * inner, traffic, bits=16)
    expected = experts.float32_layer(x, w13, w2, weights, routings[0], "silu")
    label = f"{tokens} tokens, {topk} of {count}x{hidden}x{inner}"
    return Contest(label, floor, runs, expected, len(routings), is_layer=True)
