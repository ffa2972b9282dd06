"""Every mixed-input kernel in the catalogue, forced in turn, and each route to them."""

import random
from dataclasses import replace

import pytest
import torch

import qgemm
from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, _plan
from tests.support import format_oracles, oracles
from tests.support.cases import each, shapes
from tests.support.format_cases import Matmul, fields_of
from tests.support.format_oracles import DTYPES, MX
from tests.support.graphs import verify_replays
from tests.support.mixed_cases import (
    MOE_MXFP4,
    PACKED,
    PACKED_UINT4,
    MixedInputLayer,
    MixedInputLinear,
    PackedLayer,
    PackedLinear,
    packed_format,
)
from tests.support.operands import BF16, E4M3, FP16, FP32, LAYOUTS, Draw, verify_in_layout

pytestmark = pytest.mark.hopper

MIXED = {index: kernel for index, kernel in enumerate(CATALOGUE) if kernel.decoder >= 0}
DENSE = [index for index, kernel in MIXED.items() if not kernel.tile.grouped] or [0]
GROUPED = [index for index, kernel in MIXED.items() if kernel.tile.grouped] or [0]
NARROW = [index for index in GROUPED if MIXED and MIXED[index].tile.tokens <= 64] or [0]
FP8_TOKENS = [index for index in DENSE if MIXED and MIXED[index].operands.name == "e4m3"] or [0]
WEIGHTS = [Matmul(format, "bf16", format) for format in MX]
OTHERS = [
    Matmul("fp16", "fp16", "mxfp4", FP16, accumulate=True),
    Matmul("mxfp4_tokens", "mxfp4", "mxfp8_e4m3", BF16, accumulate=True),
    Matmul("mxfp8_tokens", "mxfp8_e5m2", "mxfp4", BF16),
]
MANY = (1100, 2001, 72)


def decoder_of(case):
    element, group, fp8_tokens = packed_format(case, 256).prepacked
    return _plan.decoder_for(element, fp8_tokens, group)


def served_by(index, kind_of_case):
    """A kernel's cases take turns, so the kernels of one decoder cover its kinds of weight."""
    x = FP16 if CATALOGUE[index].operands.name == "fp16" else BF16
    cases = [kind_of_case(kind, kind=kind, activations=tokens, x=x) for kind, tokens in PACKED]
    cases = [case for case in cases if decoder_of(case) == CATALOGUE[index].decoder]
    return cases[index % len(cases)]


def plans_of(index, shape, groups=0):
    kernel = CATALOGUE[index]
    problem = _plan.Problem(*shape, kernel.operands, groups=groups, decoder=kernel.decoder)
    return _plan.candidates(problem, _plan.Device(tuning.device_clusters()), _plan.Pin(index))


def kernels(run, *arguments):
    call = qgemm.explain(run, *arguments).calls[-1]
    assert call.backend == "hopper"
    return call.kernels


def names(case, arguments):
    return [kernel.split()[0].strip(":") for kernel in kernels(case.verify, arguments)]


def verify_every_plan(index, case, arguments, plans):
    """The sums are exact, so each plan must give the bits of the first, which meets the oracle."""
    with tuning.pinned(plans[0].pin):
        (first,) = case.verify(arguments)
        assert any(f" #{index}: " in line for line in kernels(lambda: case.call(**arguments)))
    for plan in plans[1:]:
        with tuning.pinned(plan.pin):
            (result,) = case.call(**arguments)
        if plan.split == 1 or not case.kind.startswith(("fp8", "mxfp8")):
            oracles.assert_same(result, first)
        else:  # E5M2 codes span too many binades for that
            case.check(arguments, [result])


@pytest.mark.parametrize("index", DENSE, ids="kernel{:03}".format)
def test_every_dense_schedule_matches_the_oracle(device, index):
    tile, case = CATALOGUE[index].tile, served_by(index, PackedLinear)
    for shape in (tile.tokens + 3, tile.channels + 75, 1650), (3, 300 * tile.channels, 40):
        verify_every_plan(index, case, case.build(shape, device), plans_of(index, shape))


@pytest.mark.parametrize("index", GROUPED, ids="kernel{:03}".format)
def test_every_grouped_schedule_matches_the_oracle(device, index):
    case, tokens = served_by(index, PackedLayer), CATALOGUE[index].tile.tokens
    for shape in (2 * tokens, 144, 1160), (tokens * 2 // 3, 136, 72), (tokens // 3 + 4, 48, 96):
        plans = plans_of(index, shape, case.experts)
        verify_every_plan(index, case, case.build(shape, device), plans)


@pytest.mark.parametrize("index", NARROW, ids="kernel{:03}".format)
def test_a_short_last_step_keeps_every_term(device, index):
    """One GEMM ends with two of a step's four panels, and the other with one."""
    case, shape = served_by(index, PackedLayer), (12 * CATALOGUE[index].tile.tokens, 320, 1400)
    plans = plans_of(index, shape, case.experts)
    verify_every_plan(index, case, case.build(shape, device), plans)


@pytest.mark.parametrize("index", FP8_TOKENS, ids="kernel{:03}".format)
@pytest.mark.parametrize("k", [4096, 65536])
def test_a_sum_of_positive_products_loses_under_two_percent(device, index, k):
    case, draw = served_by(index, PackedLinear), Draw(k)
    format, _, block = fields_of(case.kind, k)
    weight = qgemm.quantize(draw.normal(40, k).abs(), format, block=block)
    if weight.scales.dtype == FP32:  # powers of two leave each weight exact in E4M3
        weight = replace(weight, scales=weight.scales.log2().round().exp2())
    x = draw.normal(19, k, dtype=FP32).abs().clamp(max=3.5).to(E4M3).float()
    x[:, 0] = 3.5  # so that it is its own E4M3 codes, under a power of two
    with tuning.pinned([index, tuning.ANY, tuning.ANY, 1]):
        packed = qgemm.prepack(weight.to(device), activations="fp8")
        result = qgemm.linear(x.to(device), packed).cpu()
    assert (result / (x.double() @ format_oracles.values(weight).t()) - 1).abs().max() < 0.02


@pytest.mark.parametrize(("kind", "tokens"), PACKED)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_prepacked_weight_stays_on_the_native_kernels(device, kind, tokens, dtype):
    options = {"kind": kind, "activations": tokens, "x": dtype}
    case, layer = MixedInputLinear(kind, **options), MixedInputLayer(kind, **options)
    launched = names(case, case.build((5, 72, 384), device))
    assert launched[-1] == "dense_gemm"
    assert len(launched) == 1 + (tokens == "fp8")
    assert names(layer, layer.build((20, 128, 256), device)).count("grouped_gemm") == 2


@pytest.mark.parametrize("kind", [kind for kind, tokens in PACKED if tokens == "16bit"])
@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({"group_scales": FP32}, (1, 8, 8)),
        ({"experts": 40, "topk": 33, "x": FP16, "activation": "gelu"}, (1, 136, 264)),
        ({"experts": 16, "topk": 3, "activation": "swiglu_oai"}, (2, 784, 2088)),
        ({"topk": 1, "bias": False, "x": FP16, "group_scales": FP16}, (1, 64, 16384)),
    ],
    ids=["least", "many_choices", "two_tokens", "long_row"],
)
def test_few_tokens_take_the_gemv(device, kind, changes, shape):
    case = MixedInputLayer(kind, kind=kind, **changes)
    arguments = case.build(shape, device)
    if case.topk > 1:
        arguments["topk_ids"][0, 1] = -1
    assert names(case, arguments) == ["moe_gemv,"] * 2


@pytest.mark.parametrize("index", GROUPED, ids="kernel{:03}".format)
@pytest.mark.parametrize("cluster", [1, 2])
def test_every_grouped_kernel_gathers_tokens(device, index, cluster):
    case = replace(served_by(index, PackedLayer), experts=16, topk=4)
    with tuning.pinned([index, 1, cluster]):
        assert "gathering" in kernels(case.verify, case.build((90, 48, 1280), device))[1]


@pytest.mark.parametrize("tokens", ["16bit", "fp8"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("group", [32, 128, 256])
def test_every_code_meets_every_zero_point(device, tokens, dtype, group):
    codes = torch.arange(256).remainder(16).expand(256, -1)
    zero_points = torch.arange(256)[:, None].expand(-1, 256 // group)
    scales = torch.tensor([[0.25], [0.25], [-0.5]]).repeat(86, 256 // group)[:256]
    parts = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales, "uint4", -1, (256, 256)
    weight = qgemm.QuantizedTensor(*parts, (1, group), zero_points.byte())
    packed = qgemm.prepack(weight.to(device), activations=tokens)
    result = qgemm.linear(448 * torch.eye(16, 256, dtype=dtype, device=device), packed)
    levels = (codes[:, :16] - zero_points[:, :1]).float()
    levels = levels.to(E4M3).float() if tokens == "fp8" else levels
    oracles.assert_same(result.cpu().t() + 0, (448 * levels * scales[:, :1]).to(dtype) + 0)
    assert torch.equal(packed.unpack().scales.cpu(), scales)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_plain_mx_experts_are_staged(device, format, dtype):
    case = MixedInputLayer(format, kind=format, x=dtype, prepacks=False)
    k = 352 if format == "mxfp4" else 368  # rows start on 16 bytes
    assert names(case, case.build((110, 288, k), device)).count("stage") == 2


@each(WEIGHTS + OTHERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@shapes((5, 70, 301), (70, 16, 256))
def test_views_touch_nothing_past_their_edges(device, case, layout, shape):
    verify_in_layout(case, case.build(shape, device), layout, device)


@each([*WEIGHTS[:1], *OTHERS[1:], Matmul("gradient", *list(MX)[:2], accumulate=True)])
def test_plain_mx_weights_are_staged_and_never_decoded(device, case):
    arguments = case.build(MANY, device)
    assert names(case, arguments) == ["stage", "dense_gemm"]
    verify_in_layout(case, arguments, "column_slice", device)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("accumulate", [False, True])
def test_many_tokens_without_a_bias(device, dtype, accumulate):
    case = Matmul("plain", out=dtype, accumulate=accumulate)
    case.verify(case.build(MANY, device) | {"bias": None})


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize(("copies", "as_tokens"), [(1, False), (1, True), (32, False)])
def test_every_code_under_every_scale_is_exact(device, format, copies, as_tokens):
    """Each row has one code, in a place of its own. Only a token's is rounded, to bfloat16."""
    rows, places = torch.arange(2**16), torch.arange(2**16) // 256 % 32
    codes = torch.zeros(2**16, 16 if format == "mxfp4" else 32, dtype=torch.uint8)
    codes[rows, places % codes.shape[1]] = (rows % 256).to(torch.uint8)
    scales = (rows // 256).to(torch.uint8)[:, None]
    q = qgemm.QuantizedTensor(codes.view(DTYPES[format]), scales, format, -1, (2**16, 32))
    eye, values = torch.eye(32, dtype=BF16), format_oracles.values(q)
    values = values.to(BF16) if as_tokens else values
    # A value that is not finite meets the zeros of the identity too.
    spoilt = (~values.isfinite()).sum(1, keepdim=True) > values.isinf().int()
    expected = values.float().masked_fill(spoilt, torch.nan)
    if as_tokens:
        ones = qgemm.quantize(eye[:31].to(device), "mxfp4")
        result = qgemm.matmul(q.to(device), ones.t(), FP32)
        expected = expected[:, :31]
    else:
        result = qgemm.matmul(eye.repeat(copies, 1).to(device), q.to(device).t(), FP32)[-32:].t()
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@each([MOE_MXFP4, WEIGHTS[2], OTHERS[2], PACKED_UINT4, PackedLayer("a8", activations="fp8")])
@shapes((7, 96, 288), (1024, 2048, 32))
def test_a_graph_replays_with_new_values(device, case, shape):
    verify_replays(case, shape, device)


@pytest.mark.parametrize("seed", range(12))
def test_drawn_gemms(device, seed):
    choose = random.Random(seed)
    case = choose.choice(WEIGHTS + OTHERS)
    shape = [int(2 ** choose.uniform(0, most)) for most in (9, 11, 13)]
    case.verify(case.build(shape, device, seed))


def test_weights_past_2_to_the_31_bytes(device, spare_memory):
    case, times = WEIGHTS[0], 1100
    arguments = case.build((3, 512, 4096), device)
    (expected,) = case.verify(arguments)
    large = {name: arguments[name].view(torch.uint8).repeat(times, 1) for name in ("b", "b_scales")}
    large["b"], large["bias"] = (
        large["b"].view(arguments["b"].dtype),
        arguments["bias"].repeat(times),
    )
    (result,) = case.call(**arguments | large | {"out": expected.new_empty(3, 512 * times)})
    case.check(arguments, [result[:, -512:]])
