"""The native kernels for MX weights: every tile and split, and each route to them."""

import random
from dataclasses import replace

import pytest
import torch

import qgemm
from tests.support import format_oracles, oracles
from tests.support.cases import each, shapes
from tests.support.format_cases import Matmul
from tests.support.format_oracles import DTYPES, MX
from tests.support.graphs import verify_replays
from tests.support.mixed_cases import MOE_MXFP4
from tests.support.operands import BF16, FP16, FP32, LAYOUTS, verify_in_layout

pytestmark = pytest.mark.hopper

TILES = range(10)  # of kTiles, in csrc/plan/mx_tile.h
WEIGHTS = [Matmul(format, "bf16", format) for format in MX]
OTHERS = [
    Matmul("fp16", "fp16", "mxfp4", FP16, accumulate=True),
    Matmul("mxfp4_tokens", "mxfp4", "mxfp8_e4m3", BF16, accumulate=True),
    Matmul("mxfp8_tokens", "mxfp8_e5m2", "mxfp4", BF16),
]
MANY = (1100, 2001, 72)


@pytest.fixture
def pin():
    """Takes a tile and a split."""
    yield lambda *fields: torch.ops.qgemm_hopper.pin_mx(fields)
    torch.ops.qgemm_hopper.pin_mx([])


def kernels(case, arguments):
    (call,) = qgemm.explain(case.verify, arguments).calls
    assert call.backend == "hopper"
    return [kernel.split()[0].strip(":") for kernel in call.kernels]


@each(WEIGHTS)
@pytest.mark.parametrize("tile", TILES)
@shapes((19, 203, 4390), (150, 260, 600))
def test_every_tile_matches_the_oracle(device, pin, case, tile, shape):
    pin(tile, 1)
    case.verify(case.build(shape, device))


@each([WEIGHTS[2], OTHERS[0]])
@pytest.mark.parametrize(("tile", "split"), [(0, 8), (1, 2), (4, 5), (2, 3), (5, 7), (6, 4)])
def test_every_split_matches_the_oracle_and_gives_the_same_bits_again(
    device, pin, case, tile, split
):
    pin(tile, split)
    arguments = case.build((27, 300, 2500), device)
    first = case.verify(arguments)[0].clone()
    oracles.assert_same(*case.call(**arguments), first)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_tile_gives_the_layer(device, pin, tile, dtype):
    pin(tile, 2 if tile < 3 else 1)
    case = replace(MOE_MXFP4, x=dtype)
    case.verify(case.build((110, 288, 352), device))


@each(WEIGHTS + OTHERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@shapes((5, 70, 301), (70, 16, 256))
def test_views_touch_nothing_past_their_edges(device, case, layout, shape):
    verify_in_layout(case, case.build(shape, device), layout, device)


@each([*WEIGHTS[:1], *OTHERS[1:], Matmul("gradient", *list(MX)[:2], accumulate=True)])
def test_many_tokens_meet_decoded_weights(device, case):
    arguments = case.build(MANY, device)
    assert kernels(case, arguments)[-2:] == ["decode", "torch's"]
    verify_in_layout(case, arguments, "column_slice", device)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("accumulate", [False, True])
def test_many_tokens_without_a_bias(device, dtype, accumulate):
    case = Matmul("plain", out=dtype, accumulate=accumulate)
    case.verify(case.build(MANY, device) | {"bias": None})


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize(("copies", "as_tokens"), [(1, False), (1, True), (32, False)])
def test_every_code_under_every_scale_is_exact(device, format, copies, as_tokens):
    """Each row has one code, in a place of its own. Its value is rounded only as bfloat16's is."""
    rows, places = torch.arange(2**16), torch.arange(2**16) // 256 % 32
    codes = torch.zeros(2**16, 16 if format == "mxfp4" else 32, dtype=torch.uint8)
    codes[rows, places % codes.shape[1]] = (rows % 256).to(torch.uint8)
    scales = (rows // 256).to(torch.uint8)[:, None]
    q = qgemm.QuantizedTensor(codes.view(DTYPES[format]), scales, format, -1, (2**16, 32))
    eye, values = torch.eye(32, dtype=BF16), format_oracles.values(q).to(BF16)
    # A value that is not finite meets the zeros of the identity too.
    spoilt = (~values.isfinite()).sum(1, keepdim=True) > values.isinf().int()
    expected = values.float().masked_fill(spoilt, torch.nan)
    if as_tokens:
        ones = qgemm.quantize(eye[:31].to(device), "mxfp4")
        result, expected = qgemm.matmul(q.to(device), ones.t(), FP32), expected[:, :31]
    else:
        result = qgemm.matmul(eye.repeat(copies, 1).to(device), q.to(device).t(), FP32)[-32:].t()
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@each([MOE_MXFP4, WEIGHTS[2], OTHERS[2]])
@shapes((7, 96, 288), (1024, 2048, 32))
def test_a_graph_replays_with_new_values(device, case, shape):
    case.verify(case.build(shape, device))  # cuBLAS cannot start inside a capture
    verify_replays(case, shape, device)


def test_a_few_bfloat16_tokens_take_one_kernel(device):
    assert kernels(WEIGHTS[2], WEIGHTS[2].build((16, 256, 512), device)) == ["mx_gemm"]
    layer = MOE_MXFP4.build((3, 64, 64), device)
    assert kernels(MOE_MXFP4, layer) == ["scatter", "mx_gemm", "mx_gemm", "combine"]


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
