"""The grouped ops beside vLLM's own binary, on the same inputs. They run where it is installed."""

import importlib
import itertools
from dataclasses import replace

import pytest
import torch

from tests.ops.moe.test_grouped_vllm_ops import blank, sorting_arguments
from tests.support import oracles
from tests.support.cases import OPS, each
from tests.support.expert_cases import MOE_FP8, PROBLEMS
from tests.support.operands import E4M3, FP16, FP32, Draw, map_tensors, poisoned

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]

CASES = [PROBLEMS, replace(PROBLEMS, name="tensor_fp16", scales="tensor", out=FP16)]
groups = pytest.mark.parametrize(
    "sizes", [(3, 0, 40, 1, 20), (30, 0, 35), (700, 129, 0, 64, 1, 300)], ids=str
)


@pytest.fixture(scope="module")
def vllm():
    importlib.import_module("vllm._custom_ops")
    return torch.ops._C


def both_products(vllm, case, arguments):
    theirs = map_tensors(torch.clone, arguments)
    vllm.cutlass_moe_mm(*theirs.values(), *[case.scales == "channel"] * 2)
    return *case.call(**arguments), theirs["out_tensors"]


@each(CASES)
@groups
def test_products_that_round_once_are_the_same_bits(vllm, device, case, sizes):
    arguments = case.with_sizes(sizes).build((sum(sizes), 528, 512), device)
    for name in ("a_scales", "b_scales"):
        arguments[name] = arguments[name].log2().round().exp2()
    ours, theirs = both_products(vllm, case, arguments)
    assert torch.equal(ours, theirs)


@each(CASES)
@groups
def test_the_error_of_a_product_is_no_larger(vllm, device, case, sizes):
    """Equal sums may round either way when scales are applied in another order: hence the 0.1%."""
    arguments = case.with_sizes(sizes).build((sum(sizes), 1024, 2048), device, exact=False)
    exact, _, _ = case.expected(arguments)
    ours, theirs = ((out.double() - exact).norm() for out in both_products(vllm, case, arguments))
    assert ours <= 1.001 * theirs


@pytest.mark.parametrize(("tokens", "topk", "count"), [(8, 8, 16), (13, 5, 4), (3000, 8, 128)])
@pytest.mark.parametrize(("padded", "gated"), [(False, True), (True, False)])
def test_choices_get_the_same_groups(vllm, device, tokens, topk, count, padded, gated):
    """vLLM orders the rows of one expert by chance."""
    ids = Draw().integers(-1, count - 1, tokens, topk).to(device)
    ours, theirs = (sorting_arguments(ids, count, padded) for _ in range(2))
    OPS.get_cutlass_moe_mm_data(**ours, is_gated=gated)
    options = {"blockscale_offsets": None, "is_gated": gated}
    if "sorted_expert_ids" not in str(vllm.get_cutlass_moe_mm_data.default._schema):
        for given in (ours, theirs):
            given.pop("sorted_expert_ids", None)
        # That vLLM gives a stray choice the total as its row.
        ours["output_permutation"].clamp_(max=ours["expert_offsets"][-1])
    vllm.get_cutlass_moe_mm_data(**options | theirs)

    edges = [*ours["expert_offsets"].tolist(), ids.numel()]
    for given in (ours, theirs):
        tokens_by_row, rows = given.pop("input_permutation"), given.pop("output_permutation")
        spans = itertools.pairwise(edges)
        given["tokens"] = torch.cat([tokens_by_row[slice(*span)].sort().values for span in spans])
        given["groups"] = torch.bucketize(rows, given["expert_offsets"], right=True)
        given["stray"] = rows[ids.flatten() < 0]
    for name in filter(lambda name: torch.is_tensor(ours[name]), ours):
        assert torch.equal(ours[name], theirs[name]), name


@pytest.mark.parametrize("swap", [False, True])
def test_offsets_give_the_same_sizes(vllm, device, swap):
    offsets = Draw().integers(0, 50, 301).cumsum(0).to(device)
    ours, theirs = blank(device, 2, 2, 300, 3)
    for ops, sizes in ((OPS, ours), (vllm, theirs)):
        ops.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(offsets, *sizes, 48, 80, swap)
    oracles.assert_same(ours, theirs)


@pytest.mark.parametrize(("count", "padded_m"), [(4, 16), (5, 13), (256, 128)])
def test_batches_give_the_same_sizes(vllm, device, count, padded_m):
    tokens = Draw().integers(0, padded_m, count).to(device)
    offsets, sizes = blank(device, 2, count), blank(device, 2, 2, count, 3)
    for side, ops in enumerate((OPS, vllm)):
        ops.get_cutlass_batched_moe_mm_data(
            offsets[side], *sizes[side], tokens, count, padded_m, 48, 80
        )
    oracles.assert_same(*offsets)
    oracles.assert_same(*sizes)


def test_both_support_the_grouped_product_on_hopper(vllm):
    assert OPS.cutlass_group_gemm_supported(90) == vllm.cutlass_group_gemm_supported(90)


def their_layer(vllm, x, w13, w2, w13_scales, w2_scales, topk_weights, topk_ids):
    (count, hidden, inner), device = w2.shape, x.device
    plan = sorting_arguments(topk_ids, count) | {"n": inner, "k": hidden}
    vllm.get_cutlass_moe_mm_data(*plan.values(), None, True)

    def project(rows, weight, scales, sizes):
        (m, k), n = rows.shape, weight.shape[1]
        codes, row_scales = torch.empty_like(rows, dtype=E4M3), rows.new_empty(m, 1, dtype=FP32)
        vllm.dynamic_per_token_scaled_fp8_quant(codes, rows, row_scales, None)
        out, starts = poisoned(m, n, dtype=x.dtype, device=device), plan["expert_offsets"][:-1]
        strides = (torch.full((count,), stride, device=device) for stride in (k, k, n))
        operands = (codes, weight, row_scales, scales, starts.long(), plan[sizes], *strides)
        vllm.cutlass_moe_mm(out, *operands, True, True)
        return out

    both = project(x[plan["input_permutation"]], w13, w13_scales, "problem_sizes1")
    gate, up = both.chunk(2, 1)
    down = project(torch.nn.functional.silu(gate) * up, w2, w2_scales, "problem_sizes2")
    choices = down[plan["output_permutation"]].view(*topk_ids.shape, hidden)
    return (choices * topk_weights[..., None]).sum(1).to(x.dtype)


@pytest.mark.parametrize("tokens", [16, 600])
def test_the_error_of_the_layer_is_within_5_percent(vllm, device, tokens):
    case = replace(MOE_FP8, bias=False, experts=8, topk=4)
    arguments = case.dense_arguments((tokens, 256, 2048), device, Draw())
    exact, _ = case.expected(arguments)
    results = (*case.call(**arguments), their_layer(vllm, **arguments))
    ours, theirs = (((out - exact).norm(dim=1) / exact.norm(dim=1)).mean() for out in results)
    assert ours <= 1.05 * theirs
