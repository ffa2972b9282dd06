"""Each differentiable op as float64 torch, on dequantized weights and straight through quantizing.

A formula takes a case and its arguments, on the CPU, with float64 leaves for those that have a
gradient.
"""

import itertools

import torch

from tests.support import expert_oracles, format_oracles, oracles
from tests.support.cases import Linear
from tests.support.every_op import NewAddmm, NewGrouped, NewMatmul
from tests.support.expert_cases import Layer
from tests.support.format_cases import PLAIN
from tests.support.fused.fused_cases import EPS, Mlp, QuantizedLinear
from tests.support.mixed_cases import MixedInputLayer, MixedInputLinear
from tests.support.operands import E4M3
from tests.support.sparse_cases import expanded


def _straight_through(x, rounded):
    return x + (rounded - x).detach()


def _activated(name, x):
    return x if name is None else oracles.FORMULAS.get(name, oracles.ACTIVATIONS[name].function)(x)


def _values(codes, scales, zero_points=None):
    """Of a matrix whose scales are for the tensor, its rows, or blocks of 128."""
    scales, (rows, k) = scales.double().reshape(*(*scales.shape, 1)[:2]), codes.shape
    if scales.shape[1] > 1:
        scales = scales[:, torch.arange(k) // 128]
    if 1 < len(scales) < rows:
        scales = scales[torch.arange(rows) // 128]
    return (codes.double() - (0 if zero_points is None else zero_points.view(-1, 1))) * scales


def _linear(case, x, weight, weight_scales, bias=0, weight_meta=None, **static):
    weight = weight if weight_meta is None else expanded(weight, weight_meta)
    rounded = _values(*case._quantized(x.detach().to(case.x), static).values())
    y = _straight_through(x, rounded) @ _values(weight, weight_scales).T + bias
    return _activated(case.activation, y)


def _quantized_linear(case, x, x_scales, weight, weight_scales, bias=0):
    y = _values(x, x_scales) @ _values(weight, weight_scales).T + bias
    return _activated(case.activation, y)


def _mlp(case, x, start, norm_weight, residual, **weights):
    def project(name, rows):
        rounded = _values(*oracles.tile_codes(rows.detach().float(), case.weight))
        return (
            _straight_through(rows, rounded) @ _values(weights[name], weights[f"{name}_scales"]).T
        )

    total = x + start
    both = project("w13", total * (total.square().mean(1, True) + EPS).rsqrt() * norm_weight)
    gate, up = _straight_through(both, both.to(case.x).double()).chunk(2, 1)
    return project("w2", _activated(case.activation, gate) * up)


def _mixed_input(case, x, bias=0, **parts):
    return _activated(case.activation, x @ case.values("weight", x.shape[1], parts).T + bias)


def _matmul(case, bias, **parts):
    a, b = (s if torch.is_tensor(s) else format_oracles.values(s) for s in case.operands(**parts))
    return a @ b + bias


def _grouped(case, a, b, offsets, bias):
    spans = itertools.pairwise([0, *offsets.tolist()])
    groups = [a[start:end] @ b[e] + bias[e] for e, (start, end) in enumerate(spans)]
    return torch.cat([*groups, a.new_zeros(len(a) - offsets[-1], b.shape[2])])


def _moe(case, x, topk_weights, topk_ids, expert_map=None, **weights):
    def project(name, rows, expert):
        codes, scales = weights[name], weights.get(f"{name}_scales")
        if isinstance(case, MixedInputLayer):
            weight = case.values(name, rows.shape[1], weights)[expert]
            dtype = E4M3 if case.activations == "fp8" else None
        else:
            weight = expert_oracles.dequantized(codes, scales, expert)
            dtype = None if scales is None else case.weight
        if dtype is not None:
            tile = (1, 128) if case.scales == "block" else None
            rounded = oracles.tile_codes(rows.detach().float(), dtype, tile)
            rows = _straight_through(rows, _values(*rounded))
        return rows @ weight.T + (weights[f"{name}_bias"][expert] if case.bias else 0)

    y = 0 * x
    for expert, tokens, places in expert_oracles.routes(topk_ids, len(weights["w13"]), expert_map):
        gate, up = project("w13", x[tokens], expert).chunk(2, 1)
        hidden = _activated(case.activation, gate) * oracles.up_factor(case.activation, up)
        results = topk_weights[tokens, places, None] * project("w2", hidden, expert)
        y = y.index_add(0, tokens, results)
    return y


def _addmm(case, bias, mat1, mat2):
    return 2 * bias + mat1 @ mat2 / 2


def formula(case):
    """The case's formula and the arguments that have a gradient, which most cases lack."""
    if isinstance(case, QuantizedLinear):
        return _quantized_linear, {"bias"}
    if isinstance(case, Mlp):
        return _mlp, {"x", "start", "norm_weight"}
    if isinstance(case, Linear):
        return _linear, {"x", "bias"}
    if isinstance(case, MixedInputLinear):
        return _mixed_input, {"x", "bias"}
    if isinstance(case, NewMatmul):
        return _matmul, {"bias", *(name for name in "ab" if getattr(case, name) in PLAIN)}
    if isinstance(case, NewGrouped) and case.scales is None:
        return _grouped, {"a", "b", "bias"}
    if isinstance(case, Layer):
        weights = ("w13", "w2") if case.scales is None else ()
        return _moe, {"x", "topk_weights", "w13_bias", "w2_bias", *weights}
    return (_addmm, {"bias", "mat1", "mat2"}) if isinstance(case, NewAddmm) else (None, set())


def gradients(case, arguments, grad):
    """The float64 gradient of each argument that has one, for the result's gradient `grad`."""
    function, names = formula(case)
    arguments = {name: tensor.detach().cpu() for name, tensor in arguments.items()}
    leaves = {name: t.double().requires_grad_() for name, t in arguments.items() if name in names}
    result = function(case, **arguments | leaves)
    found = torch.autograd.grad(
        result, [*leaves.values()], grad.double().cpu(), materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


def assert_near(result, expected, dtype):
    """A gradient's terms have both signs, and each meets at most four roundings to `dtype`.

    So an element's error is that of a few roundings of the largest ones. Sums in float32 get 2^-18.
    """
    assert result.shape == expected.shape
    if expected.numel():
        unit = max(torch.finfo(dtype).eps / 2, 2.0**-20)
        assert (result.double().cpu() - expected).abs().max() <= 4 * unit * expected.abs().max()
