"""`grouped_mm` with `counts`: groups that each fill the first rows of a matrix."""

import random
import re
from dataclasses import replace

import pytest
import torch

import qgemm
from tests.support import format_oracles, oracles
from tests.support.cases import each, shapes
from tests.support.expert_cases import (
    MASKED,
    MASKED_BLOCK,
    MASKED_FP8,
    Masked,
    first_everywhere,
    on_kernels,
)
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    POISON,
    Draw,
    is_poisoned,
    verify_in_layout,
)

N, K = 144, 272


def build(case, counts, m, device, n=N, k=K, **options):
    return case.with_sizes(counts).build((m, n, k), device, **options)


@first_everywhere(MASKED, 2)
@pytest.mark.parametrize("m", [4, 16, 33, 130, pytest.param(512, marks=pytest.mark.gpu)])
def test_counts_of_every_size_around_a_tile(backend, case, m):
    edges = [size + step for size in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
    counts = [0, 1, m, *(size for size in edges if size < m)]
    random.Random(m).shuffle(counts)
    n = N if backend.device.type == "cuda" else 48
    case.verify(build(case, counts, m, backend.device, n))


@first_everywhere([MASKED_BLOCK, MASKED_FP8])
@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 9, 5), (9, 5, 0), (20,), ()], ids=str)
def test_empty_groups_leave_their_neighbours_alone(backend, case, counts):
    case.verify(build(case, counts, 20, backend.device))


@each(MASKED)
def test_rows_past_a_count_may_hold_anything(backend, case):
    arguments = build(case, (9, 0, 20, 1), 20, backend.device)
    for name in {"a", "a_scales"} & set(arguments):
        for rows, count in zip(arguments[name], (9, 0, 20, 1), strict=True):
            rows[count:].view(torch.uint8).fill_(POISON)
    case.verify(arguments)


@each([MASKED_FP8, MASKED_BLOCK])
@pytest.mark.parametrize("layout", ["dense", "column_slice"])
@shapes((5, 21, 100), (70, 137, 144))
def test_ragged_n_and_k_touch_nothing_past_their_edges(backend, case, layout, shape):
    verify_in_layout(case, case.build(shape, backend.device), layout, backend.device)


@first_everywhere([MASKED_BLOCK, MASKED_FP8], 2)
@shapes((4, 4, 272), (2, 2, 256), (4, 16, 512), (1, 192, 128), (16, 16, 16))
def test_look_alike_sizes(backend, case, shape):
    """There are four groups, so M, N or the count of blocks may equal E."""
    case.verify(case.build(shape, backend.device))


@each(MASKED)
@pytest.mark.parametrize("seed", range(2))
def test_drawn_counts_and_values(backend, case, seed):
    choose = random.Random(f"{case.name} {seed}")
    m, (n, k) = choose.randint(1, 150), (16 * choose.randrange(1, 19, 2) for _ in range(2))
    counts = [choose.choice((0, m, choose.randint(0, m))) for _ in range(choose.randint(1, 5))]
    case.verify(build(case, counts, m, backend.device, n, k, seed=seed, exact=False))


@each(
    [
        Masked("tensor_scales", scales="tensor", out=FP16, bias=None),
        Masked("e5m2_fp32", E5M2, E4M3, out=FP32, bias=FP32),
        Masked("new_block", scales="block", bias=None, writes=()),
    ]
)
def test_other_dtypes_and_scales(backend, case):
    case.verify(case.build((30, N, K), backend.device, exact=False))


@pytest.mark.parametrize("m", [30, 32])
def test_block_scales_may_be_column_major(backend, m):
    arguments = MASKED_BLOCK.build((m, N, K), backend.device)
    MASKED_BLOCK.verify(arguments | {"a_scales": arguments["a_scales"].mT.contiguous().mT})


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a_scales", lambda scales: scales[..., 0]),
        ("a_scales", lambda scales: scales.to(BF16)),
        ("a_scales", lambda scales: scales[:, :1]),
        ("b_scales", lambda scales: scales[:, None]),
        ("b_scales", lambda scales: scales[:, 0]),
    ],
)
def test_every_form_of_scales(backend, name, form):
    arguments = MASKED_FP8.build((30, N, K), backend.device)
    arguments[name] = form(arguments[name])
    results = MASKED_FP8.call(**arguments)
    each_row = arguments["a_scales"].reshape(4, -1, 1).expand(4, 30, 1)
    MASKED_FP8.check(arguments | {"a_scales": each_row}, results)


@pytest.mark.parametrize("format", ["uint4", "mxfp4", "fp8"])
@pytest.mark.parametrize("m", [5, 40])
def test_16_bit_tokens_take_quantized_weights(backend, format, m):
    draw, counts = Draw(), (m, 0, 3)
    a, weights = draw.normal(3, m, 256, dtype=BF16), draw.normal(3, 48, 256)
    on_device = qgemm.quantize(weights.to(backend.device), format)
    sizes = torch.tensor(counts, device=backend.device)
    result = qgemm.grouped_mm(a.to(backend.device), on_device.t(), counts=sizes, out_dtype=FP32)
    for group, count in enumerate(counts):
        with qgemm.backend("reference"):
            weight = qgemm.quantize(weights[group], format).t()
            expected = format_oracles.gemm(a[group, :count], weight)
        oracles.assert_rounded_once(result[group, :count].cpu(), *expected)


@first_everywhere([MASKED_BLOCK, MASKED_FP8])
def test_batch_invariance_gives_a_row_the_same_bits_at_any_count(backend, case):
    m = 300 if backend.device.type == "cuda" else 19
    given = build(case, (m, m), m, backend.device, 48, 1280, exact=False) | {"out": None}
    few = {name: given[name][:, 17:19] for name in ("a", "a_scales")}
    with qgemm.batch_invariant():
        (whole,) = case.call(**given)
        (alone,) = case.call(**given | few | {"counts": torch.ones_like(given["counts"])})
    oracles.assert_same(alone[:, 0], whole[:, 17])


WRONG_COUNTS = [(31, -1, 5, 2**31 - 1), (-(2**31), 7, 0, 99), (4, 2**32 + 9, -(2**63), 2**63 - 1)]


@on_kernels
@first_everywhere([MASKED_BLOCK, MASKED_FP8])
@pytest.mark.parametrize("counts", WRONG_COUNTS, ids=str)
def test_wrong_counts_are_clamped(backend, case, counts):
    arguments = build(case, [min(max(count, 0), 30) for count in counts], 30, backend.device)
    wrong = torch.tensor(counts, dtype=torch.int64 if max(counts) >= 2**31 else torch.int32)
    verify_in_layout(case, arguments, "dense", backend.device, counts=wrong.to(backend.device))


@pytest.mark.parametrize("counts", WRONG_COUNTS, ids=str)
def test_the_reference_backend_refuses_wrong_counts(counts):
    arguments = MASKED_FP8.build((30, N, K), "cpu") | {"counts": torch.tensor(counts)}
    with pytest.raises(ValueError, match=r"^counts\[\d\] is -?\d+\. It must be from 0 to 30"):
        MASKED_FP8.call(**arguments)
    assert is_poisoned(arguments["out"])


@pytest.mark.triton
def test_triton_launches_no_programs_for_the_room_past_the_counts(device):
    def kernels(m):
        case = replace(MASKED_FP8, writes=()).with_sizes([1] * 16)
        arguments = case.build((1, 512, 16), device)
        arguments |= {name: arguments[name].expand(-1, m, -1) for name in ("a", "a_scales")}
        with qgemm.backend("triton"):
            return qgemm.explain(case.call, **arguments).calls[0].kernels

    assert kernels(2048) == kernels(8192)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda given: {"counts": None}, "offsets is None, and so is counts"),
        (lambda given: {"offsets": given["counts"]}, "offsets is given, and so is counts"),
        (lambda given: {"counts": given["counts"][:3]}, r"counts has shape.*\(4,\)"),
        (lambda given: {"expected_rows": 0}, "expected_rows is 0. It must be at least 1"),
        (
            lambda given: {"offsets": given["counts"], "counts": None, "expected_rows": 3},
            "expected_rows is given",
        ),
        (lambda given: {"a": given["a"][0]}, "a has shape.*rank 3 when counts is given"),
        (lambda given: {"a": given["a"][:3]}, r"a has shape.*\(4, M, K\)"),
        (lambda given: {"a": given["a"][..., :256]}, "b has shape"),
        (lambda given: {"a_scales": given["a_scales"][0]}, r"a_scales has shape.*\(4, 30, 3\)"),
        (
            lambda given: {"a_scales": given["a_scales"][..., :1]},
            "a_scales .* only one holds block",
        ),
        (lambda given: {"out": given["out"].flatten(0, 1)}, r"out has shape.*\(4, 30, 144\)"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    arguments = MASKED_BLOCK.build((30, N, K), "cpu")
    with pytest.raises(ValueError, match=f"^{message}"):
        MASKED_BLOCK.call(**arguments | changes(arguments))
    assert is_poisoned(arguments["out"])


@each([MASKED_FP8, MASKED_BLOCK])
@pytest.mark.parametrize("guess", [1, 40, 10**12])
def test_a_wrong_guess_of_the_counts_changes_no_result(backend, case, guess):
    arguments = build(case, [3, 0, 130, 70], 130, backend.device)
    case.check(arguments, case.call(**arguments, expected_rows=guess))


@pytest.mark.hopper
def test_a_guess_of_few_rows_gets_a_narrower_tile(device):
    arguments = build(MASKED_BLOCK, [3] * 32, 1024, device, 1024, 512)

    def tile_tokens(rows):
        (call,) = qgemm.explain(MASKED_BLOCK.call, **arguments, expected_rows=rows).calls
        return int(re.search(r"(\d+) tokens", call.kernels[0])[1])

    assert tile_tokens(3) <= 32 < tile_tokens(500)


@pytest.mark.gpu
@on_kernels
@each(MASKED[:3])
@pytest.mark.parametrize(
    ("counts", "m", "n", "k"),
    [
        ([1000, 0, 129, 1024, 1, 900], 1024, 1552, 2048),
        ([group % 7 * 11 for group in range(64)], 256, 1024, 512),
        ([group % 3 for group in range(1031)], 4, 256, 144),
    ],
    ids=["long", "short", "tiny"],
)
def test_more_tiles_than_processors(backend, case, counts, m, n, k):
    case.verify(build(case, counts, m, backend.device, n, k))
