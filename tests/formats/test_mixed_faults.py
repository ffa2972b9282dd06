"""4-bit and weight-only `linear` and `fused_moe`, under views, bad values, graphs and compilers."""

from dataclasses import replace

import pytest
import torch

from tests.ops import test_concurrency
from tests.ops.test_compile import opcheck
from tests.support import graphs, oracles
from tests.support.cases import each, shapes
from tests.support.expert_cases import without_triton
from tests.support.mixed_cases import MixedInputLayer, MixedInputLinear, PackedLayer, PackedLinear
from tests.support.operands import LAYOUTS, verify_in_layout

SCHEMES = {
    "w4a16": ("int4", "16bit"),
    "w4a16_asym": ("uint4_32", "16bit"),
    "w4a8": ("int4", "fp8"),
    "nvfp4": ("nvfp4", "16bit"),
    "mxfp4_a8": ("mxfp4", "fp8"),
    "w8a16": ("int8_64", "16bit"),
    "w8a16_fp8": ("fp8", "16bit"),
}
LINEARS, PACKED_LINEARS, LAYERS, PACKED_LAYERS = (
    [
        make(f"{name}-{make.__name__}", kind=kind, activations=activations)
        for name, (kind, activations) in SCHEMES.items()
    ]
    for make in (MixedInputLinear, PackedLinear, MixedInputLayer, PackedLayer)
)
SMALL = (5, 48, 144)


@without_triton
@each(LINEARS + LAYERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@without_triton
@each(LINEARS)
@shapes((1, 1, 1), (3, 21, 31), (33, 21, 101), (16, 16, 16), (2, 3420, 100))
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "column_slice", backend.device)


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@each([LINEARS[1], LINEARS[3]])
def test_triton_reads_zero_points_and_global_scales_by_their_strides(backend, case):
    arguments = case.build((3, 21, 101), backend.device)
    verify_in_layout(case, arguments, "every_other_column", backend.device)


@without_triton
@each(LINEARS + LAYERS)
@shapes((0, 16, 32), (3, 0, 32), (3, 16, 0))
def test_nothing_to_multiply_leaves_the_bias(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@without_triton
@each(PACKED_LINEARS + PACKED_LAYERS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, case, bad):
    arguments = case.build(SMALL, backend.device)
    (clean,) = case.verify(arguments)
    arguments["x"][2, 140] = bad
    (result,) = case.call(**arguments)
    assert not result[2].isfinite().any()
    oracles.assert_same(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@without_triton
@each(LINEARS)
def test_a_scale_that_is_nan_spoils_only_its_own_channel(backend, case):
    arguments = case.build(SMALL, backend.device)
    scales = arguments["weight_scales"]
    scales[7, -1:].copy_(torch.tensor([torch.nan if scales.is_floating_point() else 255]))
    (result,) = case.verify(arguments)
    assert result.isnan().all(0).nonzero().tolist() == [[7]]


@without_triton
@each(PACKED_LINEARS)
def test_long_sums_of_positive_values_lose_under_2_percent(backend, case):
    k = 65536
    arguments = replace(case, bias=False).build((3, 16, k), backend.device)
    weight = arguments["weight_values"]
    arguments["x"] = weight[:3].sign().to(case.x)  # so that these three sums have one sign
    (result,) = case.call(**arguments)
    assert (result.diagonal() / weight[:3].abs().sum(1) - 1).abs().max() < 0.02


@each([PACKED_LINEARS[1], PACKED_LINEARS[2], PACKED_LAYERS[3]])
def test_schemas_and_fake_kernels_match_the_ops(device, case):
    opcheck(case.call, **case.build(SMALL, device))


@each([PACKED_LINEARS[0], PACKED_LAYERS[2]])
def test_two_threads_get_the_serial_result(device, case):
    case.verify(case.build(test_concurrency.SMALL, device))
    test_concurrency.verify_on_two_threads(case, device)


@pytest.mark.hopper
@each(PACKED_LINEARS + PACKED_LAYERS)
@shapes(SMALL, (70, 48, 1104))
def test_a_graph_replays_with_new_values(device, case, shape):
    graphs.verify_replays(case, shape, device)
