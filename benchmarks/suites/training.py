"""The quantizers beside a copy of as many bytes, and a layer's training beside bf16's."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import problems
import qgemm
from contest import CONTEXT, COPY, Contest, Runs
from problems import copy_moving, gaussian, least_microseconds
from qgemm import training
from qgemm._core.formats import BLOCK, FORMATS
from qgemm.nn import Arithmetic
from qgemm.training._convert import Experts
from qgemm.training._experts import sort_choices
from suites import experts

Layers = dict[str, Callable[[Tensor], Tensor]]

WIDTH = 8192
BLOCKS = training.Recipe("fp8_block")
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
    layers: Layers = {
        "qgemm": training.convert(plain, recipe=training.Recipe(format)),
        "torch": plain,
    }
    return _steps(f"{tokens}x{n}x{k}", tokens, 1, [plain.weight], layers, plain)


def beside_torchao(tokens: int, n: int, k: int) -> Contest:
    """Its rowwise recipe, compiled. Without torchao there is no peer."""
    plain = nn.Linear(k, n, bias=False, device=problems.DEVICE, dtype=torch.bfloat16)
    layers: Layers = {
        "qgemm": training.convert(plain, recipe=training.Recipe("fp8")),
        CONTEXT: plain,
    }
    if importlib.util.find_spec("torchao"):
        float8 = importlib.import_module("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name("rowwise")
        converted = float8.convert_to_float8_training(nn.Sequential(plain), config=config)
        layers["torchao"] = torch.compile(converted, dynamic=False)
    return _steps(f"{tokens}x{n}x{k}", tokens, 1, [plain.weight], layers, plain)


def grouped(micro_batches: int, tokens: int, count: int, topk: int, n: int, k: int) -> Contest:
    """Each token picks `topk` experts, so the GEMMs have `tokens * topk` rows."""
    layer = training.GroupedLinear(
        count, k, n, bias=False, device=problems.DEVICE, dtype=torch.bfloat16
    )
    training.convert(layer, recipe=BLOCKS)
    counts = experts.choices(tokens, count, topk, False).flatten().bincount(minlength=count)
    ends = counts.cumsum(0).int()

    def peer(x: Tensor) -> Tensor:
        return torch._grouped_mm(x, layer.weight.mT, ends)

    label = f"{tokens * topk}x{n}x{k} in {count}"
    layers: Layers = {"qgemm": lambda x: layer(x, counts), "torch": peer}
    return _steps(label, tokens * topk, 1, [layer.weight], layers, peer, micro_batches)


def expert_layer(tokens: int, count: int, topk: int, hidden: int, inner: int) -> Contest:
    """From the router's choices to each token's sum, with the gradient of the router's weights."""
    w13, w2 = (
        nn.Parameter(gaussian(count, n, k) * k**-0.5)
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    floats = nn.ParameterDict({"gate_up_proj": w13, "down_proj": w2})
    layer = training.convert(Experts(floats, Arithmetic("silu", False, False)), recipe=BLOCKS)
    ids = experts.choices(tokens, count, topk, False).long()
    shares = gaussian(tokens, topk).softmax(1).requires_grad_()

    def peer(x: Tensor) -> Tensor:
        order, rows, ends = sort_choices(ids, count)
        gate, up = torch._grouped_mm(x[order // topk], w13.mT, ends.int()).chunk(2, 1)
        units = nn.functional.silu(gate) * up * shares.flatten()[order, None]
        return torch._grouped_mm(units, w2.mT, ends.int())[rows].sum(1)

    layers: Layers = {"qgemm": lambda x: layer(x, ids, shares), "torch": peer}
    layers["torch compiled"] = torch.compile(peer, dynamic=False)
    return _steps(
        f"{tokens}x{hidden}x{inner} in {count}", tokens, topk, [w13, w2, shares], layers, peer
    )


def _steps(
    label: str,
    tokens: int,
    topk: int,
    parameters: Sequence[Tensor],
    layers: Layers,
    exact: Callable[[Tensor], Tensor],
    micro_batches: int = 1,
) -> Contest:
    """Forward and backward, from 16-bit tensors to y and every gradient, with all the quantizing.

    An optimizer would change the weights between steps, so each step quantizes them afresh.
    """
    x = gaussian(tokens, parameters[0].shape[-1]).requires_grad_()
    dy = gaussian(*exact(x).shape)

    def micro_batch(forward: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
        y = forward(x)
        return y.detach(), *torch.autograd.grad(y, (x, *parameters), dy)

    def step(forward: Callable[[Tensor], Tensor], _: int = 0) -> Sequence[Tensor]:
        keeping = training.cached_weights() if micro_batches > 1 else contextlib.nullcontext()
        with keeping, torch.autograd.set_multithreading_enabled(False):
            results = micro_batch(forward)
            for _ in range(micro_batches - 1):
                for total, grad in zip(results[2:], micro_batch(forward)[2:], strict=True):
                    total.add_(grad)
        return results

    sizes = [_sample([each]).norm() for each in step(exact)]

    def decoded(results: Sequence[Tensor]) -> Tensor:
        return torch.cat([_sample([r]) / size for r, size in zip(results, sizes, strict=True)])

    runs: Runs = {name: functools.partial(step, layer) for name, layer in layers.items()}
    channels = sum(each.shape[-2:].numel() for each in parameters if isinstance(each, nn.Parameter))
    floor = least_microseconds(6 * micro_batches * tokens * topk * channels, 0)
    decoders: dict[str, Callable[[Any], Tensor]] = dict.fromkeys(runs, decoded)
    return Contest(label, floor, runs, decoded(step(exact)), 1, LAYER_TOLERANCE, decoders=decoders)


def _sample(results: Sequence[Tensor]) -> Tensor:
    """Elements from all over each result. The step is odd, so that it meets every column."""
    return torch.cat([each.flatten()[:: each.numel() // SAMPLE | 1].float() for each in results])
