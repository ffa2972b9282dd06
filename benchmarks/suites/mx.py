"""GEMMs with MX weights beside torch's bf16 one, and a MoE layer with MXFP4 experts."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import Contest, Runs
from problems import gaussian, least_microseconds
from qgemm._cli import timing
from qgemm._core.epilogue import SWIGLU_OAI_LIMIT, SWIGLU_OAI_SLOPE
from suites import experts

Projection = tuple[experts.Stack, Tensor]  # with its bias


def gemm(tokens_format: str | None, format: str, m: int, n: int, k: int) -> Contest:
    """Tokens are bf16 if they have no format. Quantizing them is not timed."""
    x, weight = gaussian(m, k), qgemm.quantize(gaussian(n, k), format)
    a = qgemm.quantize(x, tokens_format) if tokens_format else x
    if isinstance(a, qgemm.QuantizedTensor):
        x = a.dequantize(x.dtype)
    wide, out = weight.dequantize(x.dtype), x.new_empty(m, n)
    count = timing.copies_for(weight.data)
    parts = [(weight.data.clone(), weight.scales.clone()) for _ in range(count)]
    coded = [qgemm.QuantizedTensor(*each, format, -1, weight.shape).t() for each in parts]
    plain = [wide.clone().t() for _ in range(count)]
    runs: Runs = {
        "qgemm": lambda copy: qgemm.matmul(a, coded[copy], out=out),
        "torch": lambda copy: torch.mm(x, plain[copy], out=out),
    }
    traffic = weight.data.nbytes + weight.scales.nbytes + x.nbytes + out.nbytes
    floor = least_microseconds(2 * m * n * k, traffic, bits=16)
    return Contest(f"{m}x{n}x{k}", floor, runs, x.float() @ wide.float().t(), count, out=out)


def layer(
    prepacked: bool, tokens: int, count: int, topk: int, hidden: int, inner: int, *, skewed: bool
) -> Contest:
    """As gpt-oss has it: with biases, and `"swiglu_oai"`."""
    w13, w2 = (
        experts.stack("mxfp4", count, *each) for each in ((2 * inner, hidden), (hidden, inner))
    )
    biases = gaussian(count, 2 * inner), gaussian(count, hidden)
    first, second = zip((w13, w2), biases, strict=True)
    routings = experts.routings(tokens, topk, w13, skewed)
    x, weights = gaussian(tokens, hidden), gaussian(tokens, topk, dtype=torch.float32).softmax(1)

    stacks: tuple[Any, Any, Any, Any] = w13.codes, w2.codes, w13.scales, w2.scales
    if prepacked:
        stacks = w13.prepack(), w2.prepack(), None, None
    operands = x, *stacks, weights
    options: Any = {"activation": "swiglu_oai", "w13_bias": biases[0], "w2_bias": biases[1]}
    runs: Runs = {"qgemm": lambda copy: qgemm.fused_moe(*operands, routings[copy], **options)}
    if x.is_cuda and importlib.util.find_spec("triton_kernels"):
        for warps in (4, 8):
            name = f"matmul_ogs, {warps} warps"
            runs[name] = _matmul_ogs(x, first, second, weights, routings, warps)

    used = fmean(len(ids.unique()) for ids in routings) / count
    traffic = used * sum(each.codes.nbytes + each.scales.nbytes for each in (w13, w2))
    floor = least_microseconds(6 * tokens * topk * hidden * inner, traffic, bits=16)
    expected = experts.float32_layer(x, w13, w2, weights, routings[0], "swiglu_oai", *biases)
    label = f"{tokens} tokens, {topk} of {count}x{hidden}x{inner}"
    return Contest(label, floor, runs, expected, len(routings), is_layer=True)


def _kernels(module: str) -> Any:
    return importlib.import_module(f"triton_kernels.{module}")


@functools.lru_cache(maxsize=4)
def _swizzled(codes: Tensor, scales: Tensor, gated: bool, warps: int) -> tuple[Any, Any]:
    """Weights in the peer's layout for this card, and the settings that hold their scales."""
    tensors, layouts = _kernels("tensor"), _kernels("tensor_details.layout")

    def convert(stack: Tensor, dtype: Any, layout: Any, options: dict[str, Any]) -> Any:
        stack = (_interleaved(stack) if gated else stack).mT
        return tensors.convert_layout(tensors.wrap_torch_tensor(stack, dtype), layout, **options)

    values = convert(codes, tensors.FP4, *layouts.make_default_matmul_mxfp4_w_layout(1))
    factors = convert(scales, None, *layouts.make_default_matmul_mxfp4_w_scale_layout(1, warps))
    return values, _kernels("matmul_ogs").PrecisionConfig(weight_scale=factors)


def _interleaved(stack: Tensor) -> Tensor:
    """Gate and up rows in turn."""
    return torch.stack(stack.chunk(2, dim=1), dim=2).flatten(1, 2)


def _matmul_ogs(
    x: Tensor, w13: Projection, w2: Projection, weights: Tensor, routings: list[Tensor], warps: int
) -> Callable[[int], Tensor]:
    """Its router also sorts the choices by expert, so here that is not timed."""
    biases = _interleaved(w13[1]).float(), w2[1].float()

    @functools.cache
    def sorted_choices() -> list[Any]:
        empty = weights.new_full((len(x), len(w2[1])), -torch.inf)
        logits = [empty.scatter(1, ids.long(), weights.log()) for ids in routings]
        return [_kernels("routing").routing(each, weights.shape[1]) for each in logits]

    def run(copy: int) -> Tensor:
        ogs, (routing, gather, scatter) = _kernels("matmul_ogs"), sorted_choices()[copy]
        swiglu = ogs.FnSpecs("swiglu", _kernels("swiglu").swiglu_fn, ("alpha", "limit"))
        gate = ogs.FusedActivation(swiglu, (SWIGLU_OAI_SLOPE, SWIGLU_OAI_LIMIT), 2)
        values, settings = _swizzled(w13[0].codes, w13[0].scales, True, warps)
        units = ogs.matmul_ogs(
            x, values, biases[0], routing, gather, None, settings, fused_activation=gate
        )
        values, settings = _swizzled(w2[0].codes, w2[0].scales, False, warps)
        return ogs.matmul_ogs(
            units, values, biases[1], routing, None, scatter, settings, gammas=routing.gate_scal
        )

    return run
