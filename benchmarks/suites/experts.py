"""The experts' weights and the routing that the grouped and MoE suites share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import problems
import qgemm
from qgemm._cli import timing
from qgemm._core.epilogue import ACTIVATIONS
from qgemm._core.formats import SCHEMES


class Stack(NamedTuple):
    """Quantized Gaussian weights, [E, N, K], that keep the size of what they multiply."""

    each: list[qgemm.QuantizedTensor]
    codes: Tensor
    scales: Tensor
    wide: Tensor  # the same values in bf16

    def whole(self) -> qgemm.QuantizedTensor:
        parts: Any = {"data": self.codes, "scales": self.scales, "shape": self.wide.shape}
        return dataclasses.replace(self.each[0], **parts)

    def prepack(self) -> Any:
        return qgemm.prepack(self.whole())


class Layer(NamedTuple):
    x: Tensor
    w13: Stack
    w2: Stack
    weights: Tensor
    routings: list[Tensor]


@functools.lru_cache(maxsize=2)  # a MoE layer's two, for as long as only the tokens change
def stack(scheme: str, count: int, n: int, k: int) -> Stack:
    layout = SCHEMES[scheme].weight
    block = layout.block if layout.blocks else None
    floats = (problems.gaussian(n, k) * k**-0.5 for _ in range(count))
    each = [qgemm.quantize(weight, layout.name, block=block) for weight in floats]
    return Stack(
        each,
        torch.stack([weight.data for weight in each]),
        torch.stack([weight.scales for weight in each]),
        torch.stack([weight.dequantize(torch.bfloat16) for weight in each]),
    )


def choices(tokens: int, count: int, topk: int, skewed: bool) -> Tensor:
    """int32 [tokens, topk]: distinct experts for each token, drawn evenly unless `skewed`."""
    scores = torch.rand(tokens, count, device=problems.DEVICE)
    if skewed:
        order = torch.randperm(count, device=scores.device)
        busiest, idle = order[:1], order[max(count // 4, topk + 2) :]
        scores[:, idle] = -2
        scores[0::2, busiest] = 2
        scores[1::2, busiest] = -1
    return scores.topk(topk).indices.int()


def routings(tokens: int, topk: int, w13: Stack, skewed: bool) -> list[Tensor]:
    """Each reads other experts, so these stand in for copies of the weights."""
    route = functools.partial(choices, tokens, len(w13.each), topk, skewed)
    return [route() for _ in range(timing.copies_for(w13.codes[: len(route().unique())]))]


def float32_layer(
    x: Tensor, w13: Stack, w2: Stack, weights: Tensor, ids: Tensor, activation: str, *biases: Tensor
) -> Tensor:
    out, gate = torch.zeros_like(x, dtype=torch.float32), ACTIVATIONS[activation].gate
    for e in ids.unique().tolist():
        rows, places = (ids == e).nonzero(as_tuple=True)
        first, second = (bias[e] for bias in biases) if biases else (0, 0)
        hidden = gate(*(x[rows].float() @ w13.each[e].dequantize().t() + first).chunk(2, dim=1))
        out[rows] += weights[rows, places, None] * (hidden @ w2.each[e].dequantize().t() + second)
    return out


def torch_has_grouped_kernels() -> bool:
    """On other cards `torch._grouped_mm` reads the groups' sizes on the host, as no graph can."""
    return torch.cuda.get_device_capability()[0] in (9, 10)
