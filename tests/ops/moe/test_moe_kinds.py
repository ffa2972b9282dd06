"""`fused_moe`'s kinds of expert: with no gate, with limits, and with weighted inputs."""

import functools

import pytest
import torch
from torch.nn.functional import gelu, relu, silu

import qgemm
from tests.support.operands import BF16, FP16, FP32, Draw

E, H, I = 4, 256, 128  # noqa: E741
# Options, and their hidden units. Gate and up have a spread of 2, so each limit is often met.
KINDS = {
    "no_gate": ({"gated": False, "activation": "relu2"}, lambda up: relu(up) ** 2),
    "no_gate_weighted": ({"gated": False, "activation": "relu", "weighted_inputs": True}, relu),
    "weighted": ({"weighted_inputs": True}, lambda gate, up: silu(gate) * up),
    "clamped": (
        {"gate_limit": 0.5, "up_limit": 1.5},
        lambda gate, up: silu(gate.clamp(max=0.5)) * up.clamp(-1.5, 1.5),
    ),
    "clamped_output": (
        {"gate_limit": 0.5, "clamp": "output", "activation": "gelu"},
        lambda gate, up: gelu(gate).clamp(max=0.5) * up,
    ),
    "soft": (
        {"gate_limit": 2.0, "up_limit": 1.0, "clamp": "soft"},
        lambda gate, up: 2 * (gate / 2).tanh() * gate.sigmoid() * up.tanh(),
    ),
}
# Of a token's norm. The oracle has the rounded weights and x quantizes exactly, so only the hidden
# units round: by at most 2^-4 in E4M3, and in INT8 by a step over sqrt(12), which is 0.026 where
# one of the 128 outweighs the rest. 16-bit units round a few times by 2^-9.
ERRORS = {"fp8": 0.0625, "fp8_block": 0.0625, "int8": 0.03, "mxfp4": 0.01, "int4": 0.01}
each_kind = pytest.mark.parametrize("kind", KINDS)


def operands(kind, tokens, dtype=BF16, topk=2):
    draw, rows = Draw(), I * (1 + KINDS[kind][0].get("gated", True))
    ids = draw.normal(tokens, E, dtype=FP32).topk(topk).indices
    ids[1:2, 0] = -1
    return {
        "x": (1.25 * draw.integers(-1, 1, tokens, H)).to(dtype),
        "w13": (draw.normal(E, rows, H, dtype=FP32) * 2 / H**0.5).to(dtype),
        "w2": (draw.normal(E, H, I, dtype=FP32) / I**0.5).to(dtype),
        "topk_weights": torch.tensor([0.6, -1.5]).repeat(tokens, 1)[:, :topk],
        "topk_ids": ids,
        "w13_bias": draw.normal(E, rows, dtype=dtype) / 2,
        "w2_bias": draw.normal(E, H, dtype=dtype) / 8,
    }


def oracle(kind, x, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias):
    options, hidden = KINDS[kind]
    x, w13, w2, weights = (each.double() for each in (x, w13, w2, topk_weights[..., None]))
    before, after = (weights, 1) if options.get("weighted_inputs") else (1, weights)
    out = 0
    for e in range(E):
        both = (x[:, None] * before) @ w13[e].T + w13_bias[e]
        results = (hidden(*both.split(I, -1)) @ w2[e].T + w2_bias[e]) * after
        out = out + (results * (topk_ids == e)[..., None]).sum(1)
    return out


def layer(kind, **arguments):
    return qgemm.fused_moe(**arguments, w13_scales=None, w2_scales=None, **KINDS[kind][0])


@functools.cache
def quantized(kind, format, device):
    """The weights, quantized on the CPU, which compiles nothing. Then their values."""
    with qgemm.backend("reference"):
        weights = {name: qgemm.quantize(operands(kind, 1)[name], format) for name in ("w13", "w2")}
        values = {name: each.dequantize(torch.float64).to(device) for name, each in weights.items()}
    place = qgemm.prepack if format == "int4" else lambda weight: weight
    return {name: place(each.to(device)) for name, each in weights.items()}, values


def verify(device, kind, format, tokens, dtype=BF16, topk=2):
    given = {name: each.to(device) for name, each in operands(kind, tokens, dtype, topk).items()}
    weights, values = quantized(kind, format, device)
    result, expected = layer(kind, **given | weights), oracle(kind, **given | values)
    assert result.dtype == dtype
    assert ((result - expected).norm(dim=1) <= ERRORS[format] * expected.norm(dim=1)).all()


@each_kind
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_each_kind_is_its_formula(backend, kind, format):
    verify(backend.device, kind, format, 6)


@pytest.mark.hopper
@each_kind
@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_at_every_count_of_tokens(device, kind, format, dtype):
    for tokens, topk in (1, 1), (1, 2), (3, 2), (40, 1), (40, 2), (700, 2):
        verify(device, kind, format, tokens, dtype, topk)


@pytest.mark.hopper
@each_kind
@pytest.mark.parametrize("tokens", [1, 40])
def test_hopper_runs_its_own_kernels(device, kind, tokens):
    given = {name: each.to(device) for name, each in operands(kind, tokens).items()}
    given |= quantized(kind, "fp8", device)[0]
    report = str(qgemm.explain(layer, kind, **given))
    assert ("moe_gemv" if tokens == 1 else "scatter: sort") in report


@each_kind
def test_the_gradients_are_the_formulas(device, kind):
    given = {name: each.to(device) for name, each in operands(kind, 9, FP16).items()}
    leaves = [each.requires_grad_() for each in given.values() if each.is_floating_point()]
    grad = Draw(1).normal(9, H, dtype=FP16).to(device)
    found = torch.autograd.grad(layer(kind, **given), leaves, grad)
    expected = torch.autograd.grad(oracle(kind, **given), leaves, grad.double())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).float().norm() <= 2**-8 * theirs.float().norm()


@pytest.mark.parametrize("kind", ["no_gate_weighted", "soft"])
def test_it_compiles(kind):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(kind, **operands(kind, 5)), layer(kind, **operands(kind, 5)))


@pytest.mark.parametrize("kind", ["clamped", "clamped_output", "soft"])
def test_a_limit_hides_no_nan(backend, kind):
    given = {name: each.to(backend.device) for name, each in operands(kind, 6).items()}
    given |= quantized(kind, "fp8", backend.device)[0]
    given["x"][3, 5] = torch.nan
    assert layer(kind, **given).isnan().any(1).tolist() == [row == 3 for row in range(6)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate_limit": 0.0}, "gate_limit is 0.0. It must be None, or finite and over 0"),
        ({"up_limit": float("nan")}, "up_limit is nan"),
        ({"clamp": "hard"}, "clamp is 'hard'.*'soft'"),
        ({"clamp": "soft", "activation": "gelu"}, "activation is 'gelu'. It must be 'silu'"),
        ({"clamp": "output", "activation": "swiglu_oai"}, "activation is 'swiglu_oai'"),
        ({"gated": False, "activation": "swiglu_oai"}, "activation is 'swiglu_oai'"),
        ({"gated": False, "up_limit": 1.0}, "up_limit is 1.0. It must be None if gated is False"),
        ({"gated": False}, "w2 has shape"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        qgemm.fused_moe(**operands("soft", 2), w13_scales=None, w2_scales=None, **options)
