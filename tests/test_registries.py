"""Each format, scheme and activation, on every backend. A new one joins by its entry alone."""

from dataclasses import replace

import pytest
import torch

import qgemm
from qgemm._core.epilogue import ACTIVATIONS, DENSE_ACTIVATIONS, GATED_ACTIVATIONS
from qgemm._core.formats import FORMATS, SCHEMES
from tests.support import format_oracles, oracles
from tests.support.cases import CORE_GEMMS, CORE_LINEARS, each
from tests.support.format_cases import (
    BOTH,
    KINDS,
    WEIGHTS,
    Matmul,
    Quantizer,
    draw_operand,
    fields_of,
    format_of,
)
from tests.support.mixed_cases import (
    EXPERT_SCHEMES,
    PACKED,
    MixedInputLayer,
    MixedInputLinear,
    PackedLayer,
    PackedLinear,
    RoundedLinear,
    layer_of,
)
from tests.support.operands import BF16, FP16, FP32, Draw

N, K = 160, 288  # two blocks of 128 and three, the last ones ragged
QUANTIZED = [kind for kind, (_, axis, _) in WEIGHTS.items() if axis is not None]
WITH_CODEC = [kind for kind in QUANTIZED if WEIGHTS[kind][0] in format_oracles.CODECS]
# On Hopper, a few tokens and many take different kernels, each with its own epilogue.
_OFF_TRITON = [
    ("reference", 9),
    *(pytest.param("hopper", m, marks=pytest.mark.hopper) for m in (1, 9, 300)),
]
_TRITON = pytest.param("triton", 9, marks=pytest.mark.triton)
off_triton = pytest.mark.parametrize(("backend", "m"), _OFF_TRITON, indirect=["backend"])
each_m = pytest.mark.parametrize(("backend", "m"), [*_OFF_TRITON, _TRITON], indirect=["backend"])


def test_every_oracle_is_of_an_entry():
    assert set(format_oracles.CODECS) <= set(FORMATS)
    assert set(oracles.UP_FORMULAS) <= set(oracles.FORMULAS) <= set(ACTIVATIONS)


@pytest.mark.parametrize("kind", WITH_CODEC)
@pytest.mark.parametrize("rounding", ["up", "floor"])
def test_the_reference_quantizes_as_the_independent_codec_does(kind, rounding):
    (name, _, block), x = fields_of(kind, 141), Draw().activations(131, 141, FP32)
    format, expected = format_of(kind, 141), format_oracles.quantized(x, name, block, rounding)
    if format.global_scale:
        x, expected = x / expected[-1], expected[:-1]
    parts = [part for part in format.quantize(x, round_up=rounding == "up") if part is not None]
    for part, wanted in zip(parts, expected, strict=True):
        oracles.assert_same(part, wanted)


@pytest.mark.parametrize("kind", WITH_CODEC)
def test_the_reference_dequantizes_as_the_independent_codec_does(kind):
    q = draw_operand(kind, 131, 141, Draw(exact=False))
    extras = q.zero_points, q.global_scale
    values = format_of(kind, 141).dequantize(q.data, q.scales, 141, torch.float64, *extras)
    oracles.assert_same(values, format_oracles.values(q))


@pytest.mark.parametrize("name", oracles.FORMULAS)
def test_the_reference_activation_is_the_independent_formula(name):
    gate = torch.linspace(-20, 20, 4001, dtype=torch.float64)
    up = 6 * Draw().normal(len(gate), dtype=torch.float64)
    expected = oracles.FORMULAS[name](gate)
    close = {"rtol": 1e-12, "atol": 1e-12}
    torch.testing.assert_close(ACTIVATIONS[name].function(gate), expected, **close)
    expected *= oracles.up_factor(name, up)
    torch.testing.assert_close(ACTIVATIONS[name].gate(gate, up), expected, **close)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("error", [1e-3, 0.5])
def test_the_oracles_bound_holds_wherever_the_input_errs(name, error):
    x = torch.linspace(-20, 20, 4001, dtype=torch.float64)
    value, bound = oracles.activated(name, x, error)
    for share in torch.linspace(-1, 1, 9).tolist():
        assert ((oracles.activated(name, x + share * error)[0] - value).abs() <= bound).all()


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("axes", [(-1,), (0,), BOTH], ids=["rows", "columns", "dual"])
def test_each_format_is_quantized_bit_for_bit(backend, kind, axes):
    name, _, block = fields_of(kind, 141)
    case = Quantizer(kind, name, axes, block)
    case.verify(case.build((141 if block == (1, 141) else 35, 1, 141), backend.device))


def extremes(rows, format, draw):
    """Zeros and the ends of the format's range, under powers of two: they quantize exactly."""
    if format is None:
        return draw.integers(-2, 2, rows, K).float()
    if format.zero_points:
        codes = draw.integers(-1, 2, rows, K) * (format.rule.highest - format.rule.lowest) / 3
    else:
        codes = draw.integers(-1, 1, rows, K) * format.rule.highest
    codes[:, ::16], codes[:, 3::16] = codes.max(), codes.min()
    if format.sparse:
        codes *= torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0]]).repeat(rows // 2, K // 4)
    if format.global_scale:
        codes *= format.scale_element.largest / 256
    return codes * 2.0 ** (torch.arange(rows) // format.block_rows % 3 - 8)[:, None]


@pytest.mark.parametrize("kind", QUANTIZED)
def test_values_that_a_format_holds_come_back(backend, kind):
    (name, _, block), x = fields_of(kind, K), extremes(N, format_of(kind, K), Draw())
    q = qgemm.quantize(x.to(backend.device), name, block=block)
    assert torch.equal(q.dequantize().cpu(), x)


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED if kind in KINDS])
@each_m
def test_each_format_multiplies_as_a_weight(backend, kind, m):
    case = Matmul(kind, "bf16", kind)
    case.verify(case.build((m, N, K), backend.device))


@pytest.mark.parametrize("name", SCHEMES)
@each_m
def test_each_scheme_makes_a_linear_layer(backend, name, m):
    scheme, draw = SCHEMES[name], Draw()
    x, weight = extremes(m, scheme.activation, draw), extremes(N, scheme.weight, draw)
    source = torch.nn.Linear(K, N, dtype=BF16)
    source.load_state_dict({"weight": weight, "bias": draw.normal(N)})
    expected = format_oracles.gemm(x, weight.t(), source.bias.detach())
    layer = qgemm.nn.Linear.from_float(source.to(backend.device), name)
    oracles.assert_rounded_once(layer(x.to(backend.device, BF16)).detach().cpu(), *expected)


@pytest.mark.parametrize("activation", DENSE_ACTIVATIONS)
@each(CORE_GEMMS + CORE_LINEARS[:1])
@each_m
def test_each_activation_ends_a_gemm(backend, case, activation, m):
    wide = {"out": FP32} if case in CORE_GEMMS else {"x": FP32}
    case = replace(case, activation=activation, **wide)
    case.verify(case.build((m, N, K), backend.device))


@pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
@pytest.mark.parametrize("name", EXPERT_SCHEMES)
@off_triton
def test_each_activation_gates_the_experts_of_each_scheme(backend, name, activation, m):
    case = layer_of(name, activation=activation)
    case.verify(case.build((m, N, K), backend.device))


@pytest.mark.triton
@each(
    [layer_of(name) for name in EXPERT_SCHEMES]
    + [
        replace(layer_of(name, activation=activation), name=f"{name}-{activation}")
        for name in ("fp8", "mxfp4")
        for activation in GATED_ACTIVATIONS
        if activation != "silu"
    ]
)
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_each_activation_and_each_scheme_makes_experts_on_triton(backend, case):
    """It compiles for each case, so it does not meet every pair."""
    case.verify(case.build((9, N, K), backend.device))


@pytest.mark.parametrize(("kind", "activations"), PACKED)
@pytest.mark.parametrize("x", [BF16, FP16], ids=str)
@off_triton
def test_each_weight_that_can_be_prepacked_multiplies(backend, kind, activations, x, m):
    """Its tensors go in as `prepack` makes them on this device, and as it would on Hopper."""
    options = {"kind": kind, "activations": activations, "x": x}
    for case in (
        MixedInputLinear("dense", **options, scales=x),
        PackedLinear("packed", **options, scales=FP32, activation="gelu"),
        MixedInputLayer("experts", **options, group_scales=x),
        PackedLayer("packed_experts", **options, group_scales=FP32),
    ):
        case.verify(case.build((m, N, K), backend.device))
    for scales in (BF16, FP16, FP32):
        case = RoundedLinear("rounded", **options, scales=scales)
        case.verify(case.build((m, N - 3, K - 3), backend.device, exact=False))


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["int4_32", "uint4_64", "uint4_row", "int8_128", "fp8_32"])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_takes_each_size_of_group(backend, kind):
    for case in (MixedInputLinear("exact", kind), RoundedLinear("rounded", kind)):
        case.verify(case.build((9, N, K), backend.device, exact=case.name == "exact"))
