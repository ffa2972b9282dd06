"""`grouped_mm`: groups of every size, scales of every form, and offsets that are wrong."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.cases import each, shapes
from tests.support.expert_cases import (
    GROUPED,
    GROUPED_BF16,
    GROUPED_BLOCK,
    GROUPED_FP8,
    GROUPED_INT8,
    PROBLEMS,
    Grouped,
    first_everywhere,
    on_kernels,
    without_triton,
)
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    is_poisoned,
    poison_allocator,
    verify_in_layout,
)

N, K = 144, 272
EDGES = [size + step for size in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]


def build(case, sizes, device, n=N, k=K, rest=0, **options):
    return case.with_sizes(sizes).build((sum(sizes) + rest, n, k), device, **options)


@first_everywhere([GROUPED_FP8, GROUPED_BLOCK, GROUPED_INT8, GROUPED_BF16, PROBLEMS], 2)
@pytest.mark.parametrize("mean", [8, 20, 48, 99])
def test_groups_of_every_size_around_a_tile(backend, case, mean):
    """Empty groups bring the mean size down to `mean`, by which backends choose their tiles."""
    sizes = [size for size in EDGES if size <= 5 * mean]
    sizes += [0] * (sum(sizes) // mean + 1 - len(sizes))
    random.Random(mean).shuffle(sizes)
    n = N if backend.device.type == "cuda" else 48
    case.verify(build(case, sizes, backend.device, n, rest=1))


@first_everywhere([GROUPED_FP8, PROBLEMS, GROUPED_BLOCK], 2)
@pytest.mark.parametrize(
    ("sizes", "rest"),
    [
        ((0, 0, 0), 40),
        ((0, 9, 5), 0),
        ((9, 5, 0), 0),
        ((0, 0, 300, 0), 0),
        ((1,), 0),
        ((200,), 0),
        ((3, 2), 290),
        ((), 5),
    ],
    ids=str,
)
def test_empty_groups_leave_their_neighbours_alone(backend, case, sizes, rest):
    case.verify(build(case, sizes, backend.device, rest=rest))


@first_everywhere([GROUPED_FP8, PROBLEMS, GROUPED_BLOCK], 2)
@pytest.mark.parametrize("count", [512, 1031])
def test_a_thousand_groups(backend, case, count):
    sizes = [0] * count
    for group in (0, 31, 32, 255, 256, 510, 511, 512, 1022, 1023, count - 1):
        sizes[min(group, count - 1)] = 1 + group % 19
    case.verify(build(case, sizes, backend.device, n=16, rest=2))


@each([*GROUPED, PROBLEMS])
@shapes((5, 21, 100), (230, 137, 131))
def test_ragged_n_and_k_touch_nothing_past_their_edges(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "dense", backend.device)


@without_triton
@each([GROUPED_BLOCK, GROUPED_FP8, GROUPED_INT8])
@shapes((5, 21, 100), (230, 137, 131))
def test_ragged_n_and_k_in_padded_rows(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "column_slice", backend.device)


@first_everywhere([GROUPED_BLOCK, GROUPED_FP8, PROBLEMS])
@shapes((2, 3420, 128), (5, 21, 144), (4, 4, 272), (2, 2, 256), (16, 16, 16), (5, 192, 128))
def test_look_alike_and_awkward_sizes(backend, case, shape):
    """There are four groups, so M, N or both may equal E, or the count of blocks."""
    case.verify(case.build(shape, backend.device))


@each(
    [
        Grouped("tensor_scales", scales="tensor"),
        Grouped("fp16_no_bias", out=FP16, bias=None),
        Grouped("e5m2_fp32", E5M2, E4M3, out=FP32, bias=FP32),
        Grouped("block_e5m2", E4M3, E5M2, "block", bias=torch.float64),
        Grouped("fp16", FP16, FP16, None, out=FP16, bias=None),
    ]
)
def test_other_dtypes(backend, case):
    arguments = case.build((30, N, K), backend.device, exact=False)
    if case.bias == torch.float64:
        arguments["bias"] = arguments["bias"].float().double()
    case.verify(arguments)


@each(GROUPED)
@pytest.mark.parametrize("seed", range(2))
def test_drawn_groups_and_values(backend, case, seed):
    choose = random.Random(f"{case.name} {seed}")
    sizes = [choose.choice((0, 1, choose.randint(2, 150))) for _ in range(choose.randint(1, 6))]
    n, k = (16 * choose.randrange(1, 19, 2) for _ in range(2))
    case.verify(build(case, sizes, backend.device, n, k, rest=seed, seed=seed, exact=False))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a_scales", lambda scales: scales[:, 0]),
        ("a_scales", lambda scales: scales[0, 0]),
        ("a_scales", lambda scales: scales.to(BF16)),
        ("b_scales", lambda scales: scales[:, None]),
        ("b_scales", lambda scales: scales[:, 0]),
        ("b_scales", lambda scales: scales.to(FP16)),
        ("b_scales", lambda scales: -scales * torch.arange(4, device=scales.device)[:, None]),
    ],
)
def test_every_form_of_scales(backend, name, form):
    arguments = GROUPED_FP8.build((30, N, K), backend.device)
    arguments[name] = form(arguments[name])
    results = GROUPED_FP8.call(**arguments)
    GROUPED_FP8.check(arguments | {"a_scales": arguments["a_scales"].reshape(-1)}, results)


@each([GROUPED_FP8, GROUPED_BLOCK])
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_tiny_scales_meet_huge_ones(backend, case, factor):
    arguments = case.build((30, N, K), backend.device)
    arguments["a_scales"] *= factor
    arguments["b_scales"] /= factor
    case.verify(arguments)


@each([GROUPED_FP8, GROUPED_BF16])
def test_b_may_be_contiguous(backend, case):
    arguments = case.build((30, N, K), backend.device)
    case.verify(arguments | {"b": arguments["b"].contiguous()})


@each(GROUPED)
def test_rows_past_the_last_end_are_zero_whatever_they_hold(backend, case):
    arguments = build(case, (9, 0, 4), backend.device, rest=18) | {"out": None}
    for name in {"a", "a_scales"} & set(arguments):
        arguments[name][13:].view(torch.uint8).fill_(0xFF)
    poison_allocator(backend.device)
    (result,) = case.verify(arguments)
    assert result.dtype == BF16
    assert not result[13:].any()


@each([GROUPED_FP8, GROUPED_BLOCK, GROUPED_BF16])
def test_a_nan_spoils_only_its_own_row_or_channel(backend, case):
    arguments = build(case, (9, 0, 4, 7), backend.device)
    nan = torch.tensor([torch.nan])
    arguments["a"][8, 200:201].copy_(nan)
    arguments["b"][1, :, 0].copy_(nan)
    arguments["b"][3, 0, :1].copy_(nan)
    (result,) = case.verify(arguments)
    assert result.isnan().sum() == N + 7


def test_a_long_int8_sum_is_exact_and_a_longer_one_is_refused(backend):
    case = replace(GROUPED_INT8, scales="tensor", out=FP32, bias=None)
    arguments = build(case, (0, 2), backend.device, n=16, k=2**17)
    a, b = arguments["a"].fill_(-128), arguments["b"].fill_(-128)
    with pytest.raises(ValueError, match="a has K = 131072"):
        case.call(**arguments)
    k = 2**16 if backend.device.type == "cuda" else 2**13
    ones = {name: torch.ones_like(arguments[name]) for name in ("a_scales", "b_scales")}
    (result,) = case.call(**arguments | ones | {"a": a[:, :k], "b": b[:, :k]})
    assert (result == k * 128 * 128).all()


@first_everywhere(GROUPED[:3])
def test_the_same_inputs_give_the_same_bits(backend, case):
    arguments = case.build(
        (30, 48, 1040 if backend.name == "hopper" else K), backend.device, exact=False
    ) | {"out": None}
    oracles.assert_same(*case.call(**arguments), *case.call(**arguments))


WRONG_ENDS = [
    (20, 5, 25, 9),
    (-7, 3, 31, 10),
    (2**31 - 1, -(2**31), 0, 7),
    (-1, -1, -1, -1),
    (4, 2**32 + 9, -(2**63), 2**63 - 1),
]


@on_kernels
@first_everywhere([GROUPED_FP8, GROUPED_BLOCK])
@pytest.mark.parametrize("ends", WRONG_ENDS, ids=str)
def test_wrong_offsets_are_clamped(backend, case, ends):
    clamped = [min(end, 30) for end in itertools.accumulate(ends, max, initial=0)][1:]
    arguments = case.build((30, N, K), backend.device)
    arguments["offsets"] = torch.tensor(clamped, device=backend.device)
    wrong = torch.tensor(ends, dtype=torch.int64 if max(ends) >= 2**31 else torch.int32)
    verify_in_layout(case, arguments, "dense", backend.device, offsets=wrong.to(backend.device))


@pytest.mark.parametrize("ends", WRONG_ENDS, ids=str)
def test_the_reference_backend_refuses_wrong_offsets(ends):
    arguments = GROUPED_FP8.build((30, N, K), "cpu") | {"offsets": torch.tensor(ends)}
    with pytest.raises(ValueError, match=r"^offsets\[\d\] is -?\d+\. It must be from \d+"):
        GROUPED_FP8.call(**arguments)
    assert is_poisoned(arguments["out"])


def test_a_result_of_any_dtype_can_be_allocated(device):
    arguments = GROUPED_FP8.build((30, N, K), device) | {"out": None}
    result = qgemm.grouped_mm(**arguments, out_dtype=FP32)
    assert result.dtype == FP32
    GROUPED_FP8.check(arguments, [result])


@pytest.mark.gpu
@on_kernels
@each([GROUPED_FP8, GROUPED_INT8, GROUPED_BLOCK, PROBLEMS])
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [
        ([1400, 0, 129, 4000, 1, 900, 1023, 1100], 1552, 2048),
        ([group % 7 * 11 for group in range(64)], 1024, 512),
        ([group % 3 for group in range(1024)], 256, 128),
    ],
    ids=["long", "short", "tiny"],
)
def test_more_tiles_than_processors(backend, case, sizes, n, k):
    case.verify(build(case, sizes, backend.device, n, k, rest=5))
