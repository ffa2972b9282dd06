"""The ops with vLLM's names: its grouped GEMM, and the three that prepare its arguments."""

import itertools

import pytest
import torch

from tests.support.cases import OPS, shapes
from tests.support.expert_cases import INT32, INT64, PROBLEMS, Problems, on_kernels
from tests.support.operands import (
    E4M3,
    Draw,
    is_poisoned,
    map_tensors,
    place,
    poisoned,
    storage_bytes,
    verify_in_layout,
)

N, K = 144, 272


def problems(sizes, n, k, swap):
    return [[n, m, k] if swap else [m, n, k] for m in sizes]


def blank(device, *shape, dtype=INT32):
    return poisoned(*shape, dtype=dtype, device=device)


@shapes((30, N, K), (30, K, K))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("swap", [False, True])
def test_weights_and_sizes_may_come_either_way_round(backend, shape, transposed, swap):
    arguments = PROBLEMS.build(shape, backend.device)
    changes = {
        "b_tensors": arguments["b_tensors"] if transposed else arguments["b_tensors"].mT,
        "problem_sizes": arguments["problem_sizes"][:, [0, 1, 2] if swap else [1, 0, 2]],
    }
    PROBLEMS.check(arguments, PROBLEMS.call(**arguments | changes))


@pytest.mark.parametrize("scales", ["tensor", "channel"])
@pytest.mark.parametrize("index", [INT32, INT64], ids=str)
@pytest.mark.parametrize("flags", [False, True])
def test_the_flags_may_be_given_or_left_out(backend, scales, index, flags):
    case = Problems("", scales=scales, index=index)
    arguments = case.build((30, N, K), backend.device)
    OPS.cutlass_moe_mm(*arguments.values(), *[scales == "channel"] * 2 * flags)
    case.check(arguments, [arguments["out_tensors"]])


@pytest.mark.parametrize("shape", [(4 * N,), (4, 1, N), (4, N, 1)], ids=str)
def test_channel_scales_may_have_any_of_their_shapes(backend, shape):
    arguments = PROBLEMS.build((30, N, K), backend.device)
    scales = arguments["b_scales"].view(shape)
    PROBLEMS.check(arguments, PROBLEMS.call(**arguments | {"b_scales": scales}))


@pytest.mark.parametrize(("flag", "name"), [("per_act_token", "a"), ("per_out_ch", "b")])
def test_a_flag_that_contradicts_its_scales_is_refused(flag, name):
    with pytest.raises(ValueError, match=f"^{name}_scales has shape.*as {flag} is False"):
        PROBLEMS.call(**PROBLEMS.build((30, N, K), "cpu"), **{flag: False})


def with_groups(starts, sizes, device, m=30):
    arguments = PROBLEMS.build((m, N, K), device)
    arguments["expert_offsets"] = torch.tensor(starts, device=device)
    arguments["problem_sizes"] = torch.tensor(problems(sizes, N, K, False), device=device).int()
    return arguments


@pytest.mark.parametrize("starts", [(0, 130, 260, 390), (400, 3, 0, 200)], ids=str)
def test_groups_need_not_touch_nor_be_in_order(backend, starts):
    PROBLEMS.verify(with_groups(starts, (17, 129, 0, 1), backend.device, m=520))


def strided_rows(tensor, first, count, stride):
    """The indices of `count` rows' elements in the flattened tensor."""
    length = tensor.shape[-1]
    return first * length + stride * torch.arange(count)[:, None] + torch.arange(length)


# For each group, the strides of a, b and out. The last two groups have the usual ones.
STRIDES = {
    "a": [(2 * K, K, N), (K + 16, K, N)],
    "b": [(K, 2 * K, N), (K, K + 16, N)],
    "out": [(K, K, 2 * N), (K, K, N + 8)],
    "odd": [(K + 1, K + 3, N + 1), (0, K // 2, N)],
}


@pytest.mark.parametrize("index", [INT32, INT64], ids=str)
@pytest.mark.parametrize("strides", STRIDES.values(), ids=STRIDES)
def test_each_group_follows_its_own_strides(backend, strides, index):
    starts, sizes, strides = (0, 40, 200, 230), (19, 70, 0, 9), [*strides, *[(K, K, N)] * 2]
    arguments = with_groups(starts, sizes, "cpu", m=240)
    a, b = (arguments[name].double() for name in ("a_tensors", "b_tensors"))
    # Small integers and scales that are powers of two make every result exact.
    a, b = a.clamp(-2, 2).round(), b.mT.clamp(-2, 2).round().contiguous()
    a_scales, b_scales = 2.0 ** (torch.arange(240) % 3), 2.0 ** (torch.arange(4 * N) % 5).view(4, N)
    expected = torch.full((240, N), 0.5, dtype=torch.float64)
    for group, (start, m, (of_a, of_b, of_out)) in enumerate(
        zip(starts, sizes, strides, strict=True)
    ):
        tokens = a.flatten()[strided_rows(a, start, m, of_a)] * a_scales[start : start + m, None]
        weight = b.flatten()[strided_rows(b, group * N, N, of_b)] * b_scales[group, :, None]
        expected.view(-1)[strided_rows(expected, start, m, of_out)] = tokens @ weight.t()

    arguments |= {"a_tensors": a.to(E4M3), "b_tensors": b.to(E4M3), "a_scales": a_scales}
    arguments |= {"b_scales": b_scales, "out_tensors": torch.full((240, N), 0.5)}
    columns = torch.tensor(strides, dtype=index).unbind(1)
    arguments |= zip(("a_strides", "b_strides", "c_strides"), columns, strict=True)
    (out,) = PROBLEMS.call(**{name: t.to(backend.device) for name, t in arguments.items()})
    assert torch.equal(out.cpu().double(), expected)


@pytest.mark.parametrize(
    ("name", "strides"),
    [("a_tensors", "a_strides"), ("b_tensors", "b_strides"), ("out_tensors", "c_strides")],
)
def test_a_view_with_padded_rows_may_give_its_own_stride(backend, name, strides):
    arguments = PROBLEMS.build((30, N, K), backend.device)
    given = arguments[name].mT if name == "b_tensors" else arguments[name]
    wide = poisoned(*given.shape[:-1], 400, dtype=given.dtype, device=backend.device)
    changes = {name: wide[..., : given.shape[-1]].copy_(given)}
    changes[strides] = torch.full_like(arguments[strides], 400)
    PROBLEMS.check(arguments, PROBLEMS.call(**arguments | changes))


@pytest.mark.parametrize(
    ("name", "stride"), [("a_strides", 9 * K), ("b_strides", -K), ("c_strides", N - 1)]
)
def test_the_reference_backend_refuses_strides_that_do_not_fit(name, stride):
    arguments = with_groups((0, 10, 20, 30), (10, 10, 10, 0), "cpu")
    arguments[name][2] = stride
    with pytest.raises(ValueError, match=rf"^{name}\[2\] is {stride}\. For that group's"):
        PROBLEMS.call(**arguments)
    assert is_poisoned(arguments["out_tensors"])


WRONG_GROUPS = [
    ((0, 10, 25, 30), (4, -3, 9, 2), (4, 0, 5, 0)),
    ((2**40, 31, 2**63 - 1, 20), (5, 5, 2**31 - 1, 2**31 - 1), (0, 0, 0, 10)),
]


@on_kernels
@pytest.mark.parametrize(("starts", "sizes", "clamped"), WRONG_GROUPS, ids=["long", "far"])
def test_groups_are_clamped_to_the_rows(backend, starts, sizes, clamped):
    arguments = with_groups([min(start, 30) for start in starts], clamped, backend.device)
    wrong = with_groups(starts, sizes, backend.device)
    changes = {name: wrong[name] for name in ("expert_offsets", "problem_sizes")}
    verify_in_layout(PROBLEMS, arguments, "dense", backend.device, **changes)


@on_kernels
def test_groups_that_overlap_or_start_early_stay_inside_the_output(backend):
    arguments = with_groups((-5, 0, -(2**40), 1), (30, 30, 30, 2**30), backend.device)
    arguments = map_tensors(lambda tensor: place(tensor, "column_slice"), arguments)
    (out,) = PROBLEMS.call(**arguments)
    out.copy_(poisoned(*out.shape, dtype=out.dtype))
    assert is_poisoned(storage_bytes(out))


@pytest.mark.parametrize(("starts", "sizes", "clamped"), WRONG_GROUPS, ids=["long", "far"])
def test_the_reference_backend_refuses_groups_outside_the_rows(starts, sizes, clamped):
    arguments = with_groups(starts, sizes, "cpu")
    with pytest.raises(ValueError, match=r"^expert_offsets\[\d\] is \d+, and problem_sizes"):
        PROBLEMS.call(**arguments)
    assert is_poisoned(arguments["out_tensors"])


def sorting_arguments(ids, count, padded=False):
    device = ids.device
    arguments = {
        "topk_ids": ids,
        "expert_offsets": blank(device, count + 1),
        "problem_sizes1": blank(device, count, 3),
        "problem_sizes2": blank(device, count, 3),
        "input_permutation": blank(device, ids.numel()),
        "output_permutation": blank(device, ids.numel()),
        "num_experts": count,
        "n": 48,
        "k": 80,
    }
    extras = {"blockscale_offsets": count + 1, "sorted_expert_ids": ids.numel()}  # as FP4 asks
    return arguments | {name: blank(device, size) for name, size in extras.items() if padded}


def check_sorting(arguments, gated=True):
    ids, count = arguments["topk_ids"].flatten().tolist(), arguments["num_experts"]
    order = sorted((i for i, id in enumerate(ids) if 0 <= id < count), key=ids.__getitem__)
    rows, sizes = {choice: row for row, choice in enumerate(order)}, [*map(ids.count, range(count))]
    swap = len(ids) <= 64 and "blockscale_offsets" not in arguments
    tokens = [choice // arguments["topk_ids"].shape[1] for choice in order]
    expected = {
        "expert_offsets": [0, *itertools.accumulate(sizes)],
        "problem_sizes1": problems(sizes, 96 if gated else 48, 80, swap),
        "problem_sizes2": problems(sizes, 80, 48, swap),
        "input_permutation": tokens + [-1] * (len(ids) - len(order)),
        "output_permutation": [rows.get(choice, len(ids)) for choice in range(len(ids))],
        "sorted_expert_ids": [ids[choice] for choice in order] + [-1] * (len(ids) - len(order)),
        "blockscale_offsets": [0, *itertools.accumulate(size + -size % 128 for size in sizes)],
    }
    for name in expected.keys() & arguments.keys():
        assert arguments[name].tolist() == expected[name], name


@pytest.mark.parametrize(
    ("tokens", "topk", "count"),
    [(1, 1, 1), (8, 8, 9), (13, 5, 4), (5, 3, 130), (1500, 6, 3), (0, 2, 3), (4, 0, 3), (4, 2, 0)],
)
@pytest.mark.parametrize(("padded", "gated"), [(False, True), (True, False)])
def test_choices_are_sorted_stably(backend, tokens, topk, count, padded, gated):
    ids = Draw(tokens).integers(-1, count, tokens, topk).to(backend.device)
    arguments = sorting_arguments(ids, count, padded)
    arguments["input_permutation"].fill_(7)
    OPS.get_cutlass_moe_mm_data(**arguments, is_gated=gated)
    check_sorting(arguments, gated)


@pytest.mark.parametrize("layout", ["offset_by_one", "every_other_column", "transposed"])
def test_sorting_takes_views_and_any_ids(backend, layout):
    ids = Draw().integers(0, 3, 40, 3)
    ids[::7, 1], ids[3, 0] = 2**31 - 1, -(2**31)
    arguments = sorting_arguments(ids.to(backend.device), 4, padded=True)
    arguments = map_tensors(lambda tensor: place(tensor, layout), arguments)
    OPS.get_cutlass_moe_mm_data(**arguments)
    check_sorting(arguments)
    for tensor in filter(torch.is_tensor, arguments.values()):
        assert is_poisoned(storage_bytes(tensor.fill_(-1)))


@pytest.mark.gpu
@on_kernels
def test_a_captured_sort_replays_with_new_ids(backend):
    arguments = sorting_arguments(blank(backend.device, 300, 4), 1024, padded=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        OPS.get_cutlass_moe_mm_data(**arguments)
    for seed in range(2):
        arguments["topk_ids"].copy_(Draw(seed).integers(0, 1023, 300, 4))
        graph.replay()
        check_sorting(arguments)


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("swap", [False, True])
def test_sizes_follow_from_offsets(backend, count, swap):
    sizes = Draw().integers(0, 99, count).tolist()
    offsets = torch.tensor([0, *itertools.accumulate(sizes)], device=backend.device)
    first, second = blank(backend.device, 2, count, 3)
    OPS.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(offsets, first, second, 48, 80, swap)
    assert first.tolist() == problems(sizes, 96, 80, swap)
    assert second.tolist() == problems(sizes, 80, 48, swap)


@pytest.mark.parametrize(("count", "padded_m"), [(4, 16), (5, 13), (1100, 7), (3, 0), (0, 9)])
def test_batched_groups_start_at_multiples(backend, count, padded_m):
    sizes = Draw().integers(0, padded_m, count).to(backend.device)
    offsets, (first, second) = blank(backend.device, count), blank(backend.device, 2, count, 3)
    OPS.get_cutlass_batched_moe_mm_data(offsets, first, second, sizes, count, padded_m, 48, 80)
    assert offsets.tolist() == [group * padded_m for group in range(count)]
    assert first.tolist() == problems(sizes.tolist(), 96, 80, count * padded_m <= 64)
    assert second.tolist() == problems(sizes.tolist(), 80, 48, count * padded_m <= 64)


def preparing_calls():
    ids = Draw().integers(0, 3, 40, 3)
    sizes = {"problem_sizes1": blank("cpu", 4, 3), "problem_sizes2": blank("cpu", 4, 3)}
    sizes |= {"n": 48, "k": 80}
    batched = {"expert_offsets": blank("cpu", 4), "expert_num_tokens": ids[:4, 0]}
    return {
        "get_cutlass_moe_mm_data": sorting_arguments(ids, 4, padded=True),
        "get_cutlass_moe_mm_problem_sizes_from_expert_offsets": sizes
        | {"expert_first_token_offset": torch.arange(5), "swap_ab": True},
        "get_cutlass_batched_moe_mm_data": sizes
        | batched
        | {"num_local_experts": 4, "padded_m": 9},
    }


@pytest.mark.parametrize("op", preparing_calls())
def test_each_bad_argument_of_a_preparing_op_is_named(op):
    arguments = preparing_calls()[op]
    for name, value in arguments.items():
        tensors = [value.float(), value[None], value.to("meta")] if torch.is_tensor(value) else []
        for wrong in [-1, 2**31] if type(value) is int else tensors:
            with pytest.raises(ValueError, match=rf"^{name} (has|is) "):
                getattr(OPS, op)(**arguments | {name: wrong})
    with pytest.raises(ValueError, match=r"^problem_sizes2 overlaps problem_sizes1"):
        getattr(OPS, op)(**arguments | {"problem_sizes2": arguments["problem_sizes1"]})
    assert is_poisoned(arguments["problem_sizes1"])


@pytest.mark.parametrize("op", preparing_calls())
def test_a_preparing_op_declares_what_it_writes(op):
    report = torch.library.opcheck(getattr(OPS, op).default, (), preparing_calls()[op])
    assert set(report.values()) == {"SUCCESS"}


def test_the_grouped_gemm_is_supported_from_ampere_on():
    answers = [OPS.cutlass_group_gemm_supported(capability) for capability in (75, 80, 90, 120)]
    assert answers == [False, True, True, True]
