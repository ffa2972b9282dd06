"""Which calls take CUTLASS's collectives, by default and under `qgemm.backend("cutlass")`."""

import pytest
import torch

import qgemm
from tests.ops.moe import test_grouped_vllm_ops as vllm_ops
from tests.support import graphs
from tests.support.cases import BY_NAME, Gemm, each, shapes
from tests.support.epilogue_cases import Fused
from tests.support.expert_cases import (
    GROUPED_BLOCK,
    GROUPED_FP8,
    GROUPED_INT8,
    INT64,
    MOE_FP8,
    PROBLEMS,
)
from tests.support.foreach_cases import FOREACH_FP8, Foreach
from tests.support.operands import BF16, E4M3, FP32, INT8, LAYOUTS, verify_in_layout

pytestmark = pytest.mark.hopper

SHAPE = (30, 144, 272)
GROUPED = [GROUPED_FP8, GROUPED_INT8, PROBLEMS]


@pytest.fixture
def forced():
    with qgemm.backend("cutlass"):
        yield


def ran(case, shape, device):
    """The backend of a call whose result is right, and its kernels' names."""
    (call,) = qgemm.explain(case.verify, case.build(shape, device)).calls
    return call.backend, [kernel.split()[0].strip(":") for kernel in call.kernels]


def listed(codes, shapes):
    return Foreach("", Gemm("", codes, codes), tuple((Gemm("", codes, codes), s) for s in shapes))


@pytest.mark.parametrize("codes", [E4M3, INT8], ids=str)
@pytest.mark.parametrize(("tokens", "tile"), [(5, 16), (60, 64), (90, 96), (300, 160)])
def test_a_list_is_one_launch_in_the_tile_that_suits_it(device, codes, tokens, tile):
    case = listed(codes, [(tokens - i % 4, 1 + 7 * i, 40 * i) for i in range(69)])
    (call,) = qgemm.explain(case.verify, case.build((tokens, 1000, 272), device)).calls
    (kernel,) = call.kernels
    assert kernel.startswith("ptr_array_gemm") and f" {tile} tokens" in kernel


def test_problems_that_the_kernel_lacks_run_beside_those_of_each_kind(device):
    others = ((Gemm("", INT8, INT8), SHAPE), (BY_NAME["block"], SHAPE), (Gemm(""), SHAPE))
    names = ["dense_gemm", "ptr_array_gemm", "ptr_array_gemm"]
    assert ran(Foreach("", Gemm(""), others), SHAPE, device) == ("hopper", names)


def test_replays_of_a_list_give_the_same_bits_in_any_tile(device):
    gemm = Gemm("", out=FP32)
    given = gemm.build((300, 272, 4096), device, exact=False)

    def run(tokens):
        lists = [given["a"][:tokens]], [given["b"]], [given["a_scales"][:tokens]]
        return qgemm.foreach_scaled_mm(*lists, [given["b_scales"]], FP32)[0]

    expected, graph = run(300), torch.cuda.CUDAGraph()
    gemm.check(given, [expected])
    with torch.cuda.graph(graph):
        results = [run(tokens) for tokens in (300, 5, 60) * 5]
    for _ in range(20):
        graph.replay()
        assert all(torch.equal(result, expected[: len(result)]) for result in results)


def test_vllms_op_has_the_ptr_array_kernel_follow_the_grouped_one(device):
    assert ran(PROBLEMS, SHAPE, device) == ("hopper", ["grouped_gemm", "ptr_array_gemm"])
    assert ran(GROUPED_FP8, SHAPE, device) == ("hopper", ["grouped_gemm"])


@each(GROUPED)
@shapes((1, 144, 272), SHAPE, (150, 33, 272), (900, 400, 1168))
def test_forced_groups_take_the_ptr_array_kernel_alone(forced, device, case, shape):
    assert ran(case, shape, device) == ("cutlass", ["ptr_array_gemm"])


@each([*GROUPED, FOREACH_FP8, "fp8"])
def test_a_graph_of_forced_calls_replays_with_new_values(forced, device, case):
    graphs.verify_replays(case, SHAPE, device)


@each([*GROUPED, "fp8", "int8_azp_token"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_forced_calls_take_views(forced, device, case, layout):
    verify_in_layout(case, case.build(SHAPE, device), layout, device)


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("strides", vllm_ops.STRIDES.values(), ids=vllm_ops.STRIDES)
def test_forced_groups_follow_their_own_strides(backend, strides):
    with qgemm.backend("cutlass"):
        vllm_ops.test_each_group_follows_its_own_strides(backend, strides, INT64)


@each(["fp8", "fp8_token_tensor", "int8", "int8_azp_token", Fused("residual", residual=BF16)])
def test_forced_dense_calls_take_the_dense_collective(forced, device, case):
    assert ran(case, SHAPE, device) == ("cutlass", ["cutlass_gemm"])


@pytest.mark.parametrize(("name", "n"), [("fp8", 21), ("fp8_tensor_channel", 144)])
def test_ragged_results_and_other_biases_take_the_ptr_array_kernel(forced, device, name, n):
    assert ran(BY_NAME[name], (30, n, 272), device) == ("cutlass", ["ptr_array_gemm"])


@each(["block", "e5m2", "fp8_gelu", "fp8_promoted", GROUPED_BLOCK, MOE_FP8])
def test_hoppers_own_kernels_take_what_no_collective_can(forced, device, case):
    (call,) = qgemm.explain(case.verify, case.build(SHAPE, device)).calls
    assert call.backend == "hopper" and "collective" in call.reason


def test_a_forced_call_leaves_the_planner_free(device):
    with qgemm.backend("cutlass"):
        BY_NAME["fp8"].verify(BY_NAME["fp8"].build(SHAPE, device))
    assert ran(BY_NAME["fp8"], SHAPE, device) == ("hopper", ["dense_gemm"])
