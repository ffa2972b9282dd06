"""`qgemm.sparse` and the stored layout, and the sparse GEMM beside the dense one."""

import itertools
import random

import pytest
import torch

import qgemm
from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support import oracles
from tests.support.cases import OPS, each, shapes
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    LAYOUTS,
    Draw,
    place,
    poisoned,
    raw,
)
from tests.support.sparse_cases import (
    CORE_SPARSE,
    SPARSE,
    SPARSE_BF16,
    SPARSE_FP8,
    SPARSE_INT8,
    compressed,
    draw_weight,
    expanded,
)

every_dtype = pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8, FP16, BF16], ids=str)


def assert_same_parts(parts, expected):
    for part, wanted in zip(parts, expected, strict=True):
        assert part.is_contiguous()
        oracles.assert_same(part, wanted)


def test_the_stored_bytes_never_change(device):
    weight = torch.tensor(
        [[0, 5, 0, -6, 0, 0, 7, 0, 0, 0, 0, 0], [1, 2, 0, 0, 0, 0, 3, 4, 8, 0, 0, 0]]
    )
    bt_nzs, bt_meta = qgemm.sparse.compress(weight.to(device, INT8))
    assert bt_nzs.tolist() == [[5, -6, 0, 7, 0, 0], [1, 2, 3, 4, 8, 0]]
    expected = torch.full((4, 16, 8), 0x44, dtype=torch.uint8)
    expected[0, :2, 0] = torch.tensor([0x8D, 0xE4])
    oracles.assert_same(bt_meta, expected)


@every_dtype
@pytest.mark.parametrize("size", [(1, 4), (17, 100), (33, 260), (0, 8), (3, 0)], ids=str)
def test_every_device_compresses_to_the_documented_layout_and_back(device, dtype, size):
    weight = draw_weight(*size, dtype, Draw(exact=False))
    parts = qgemm.sparse.compress(weight.to(device))
    assert_same_parts(parts, compressed(weight))
    assert torch.equal(qgemm.sparse.decompress(*parts).cpu().float(), weight.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_compress_and_decompress_as_their_copies_do(device, layout):
    weight = draw_weight(19, 72, INT8, Draw()).to(device)
    parts = OPS.cutlass_sparse_compress(place(weight, layout))
    assert_same_parts(parts, compressed(weight))
    oracles.assert_same(qgemm.sparse.decompress(*(place(p, layout) for p in parts)), weight)


def test_the_op_keeps_the_first_two_of_too_many_non_zeros(device):
    weight = torch.tensor(list(itertools.product((0, 1), repeat=4))) * torch.arange(1, 5)
    parts = OPS.cutlass_sparse_compress(weight.to(device, INT8))
    assert torch.equal(expanded(*parts).cpu(), weight * ((weight != 0).cumsum(1) <= 2))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FP16, BF16], ids=str)
def test_a_negative_zero_is_a_zero_and_a_nan_is_not(device, dtype):
    weight = torch.tensor([[-0.0, -0.0, torch.nan, 1], [-0.0, -0.0, -0.0, -2]]).to(dtype)
    assert_same_parts(qgemm.sparse.compress(weight.to(device)), compressed(weight))


def test_compress_names_the_first_group_that_is_not_sparse(device, monkeypatch):
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 4 * 24)
    weight = draw_weight(12, 24, BF16, Draw()).to(device)
    weight[6, 8:11], weight[6, 11], weight[6, 20:], weight[7, :4] = 1, 0, 1, 1
    with pytest.raises(ValueError, match=r"weight\[6, 8:12\] has 3 non-zeros.*prune"):
        qgemm.sparse.compress(weight)


@pytest.mark.parametrize("dtype", [E4M3, INT8, BF16, FP32], ids=str)
def test_prune_keeps_the_two_largest_and_the_earlier_of_equals(device, dtype):
    weight = torch.tensor(list(itertools.product((-128, -2, 0, 2, 96), repeat=4))).view(5, 25, 20)
    given = weight.to(dtype).to(device).mT.contiguous().mT
    expected = []
    for group in weight.view(-1, 4).tolist():
        kept = sorted(range(4), key=lambda place: -abs(group[place]))[:2]
        expected.append([value * (place in kept) for place, value in enumerate(group)])
    oracles.assert_same(qgemm.sparse.prune(given), torch.tensor(expected).view(5, 25, 20).to(dtype))
    assert torch.equal(given.cpu().float(), weight.float())


def test_prune_hides_no_nan(device):
    weight = torch.tensor([3, 2, 1, torch.nan], device=device)
    pruned = qgemm.sparse.prune(weight)
    oracles.assert_same(pruned, torch.tensor([3, 0, 0, torch.nan]))


def test_strips_join_up(monkeypatch):
    weight = Draw().normal(21, 72, dtype=BF16)
    expected = qgemm.sparse.prune(weight)
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 5 * 72)
    oracles.assert_same(qgemm.sparse.prune(weight), expected)
    assert_same_parts(qgemm.sparse.compress(expected), compressed(expected))
    oracles.assert_same(qgemm.sparse.decompress(*compressed(expected)), expected)
    SPARSE_INT8.verify(SPARSE_INT8.build((7, 21, 72), "cpu"))


@each(SPARSE)
def test_each_kind_of_operand_matches_the_oracle(backend, case):
    case.verify(case.build((7, 144, 288), backend.device))


@each(CORE_SPARSE)
@shapes((1, 1, 4), (3, 21, 100), (48, 48, 48), (131, 75, 260), (5, 21, 2052))
def test_ragged_and_look_alike_shapes_match_the_oracle(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each([SPARSE_FP8, SPARSE_BF16])
def test_random_values_stay_within_their_rounding(backend, case):
    case.verify(case.build((7, 144, 288), backend.device, exact=False))


@pytest.mark.parametrize("seed", range(6))
def test_int8_has_the_bits_of_the_dense_gemm_of_the_pruned_weight(backend, seed):
    size, draw = random.Random(seed).randint, Draw(seed)
    m, n, k = size(1, 80), 2 * size(0, 80) + 1, 4 * size(1, 150)
    weight = qgemm.sparse.prune(draw.codes(n, k, INT8))
    given = draw.codes(m, k, INT8), weight, draw.scales(m, 1), draw.scales(1, n)
    a, dense, *scales = (tensor.to(backend.device) for tensor in given)
    expected = ((given[0].long() @ weight.long().t()).float() * given[3] * given[2]).to(BF16)
    oracles.assert_same(qgemm.scaled_mm(a, dense.t(), *scales), expected)
    # Each of the CPU and the device runs what the other compressed.
    for made_on, run_on in (("cpu", backend.device), (backend.device, "cpu")):
        parts = qgemm.sparse.compress(weight.to(made_on))
        arguments = [t.to(run_on) for t in (poisoned(m, n, dtype=BF16), a, *parts, *scales)]
        with qgemm.backend("reference" if run_on == "cpu" else backend.name):
            OPS.cutlass_scaled_sparse_mm(*arguments)
        oracles.assert_same(arguments[0], expected)


@pytest.mark.triton
@each([SPARSE_INT8, SPARSE_FP8, SPARSE_BF16])
@pytest.mark.parametrize(("tiling", "parts"), [(0, 3), (1, 2), (2, 1), (3, 1), (3, 2)])
def test_every_triton_tiling_matches_the_oracle(device, case, tiling, parts):
    with qgemm.backend("triton"), forced_tiling(tiling, parts):
        case.verify(case.build((131, 144, 288), device))


@each(CORE_SPARSE)
@shapes((0, 16, 32), (5, 0, 32), (5, 16, 0))
def test_an_empty_problem_gives_nothing_or_the_bias(backend, case, shape):
    case.verify(case.build(shape, backend.device))


def test_the_longest_int8_sum_is_exact(backend):
    k = 131068
    weight = torch.tensor([-128, 0, 0, -128], dtype=INT8, device=backend.device).repeat(16, k // 4)
    out, one = poisoned(1, 16, dtype=FP32, device=backend.device), weight.new_ones(1).float()
    a = weight.new_full((1, k), -128)
    OPS.cutlass_scaled_sparse_mm(out, a, *qgemm.sparse.compress(weight), one, one)
    assert (out == 128 * 128 * k // 2).all()


@pytest.mark.parametrize(("row", "column"), [(-2.0, 0.5), (0.0, 3.0), (1e-30, 1e30)])
def test_scales_may_be_negative_zero_or_far_from_one(backend, row, column):
    arguments = SPARSE_FP8.build((7, 144, 288), backend.device)
    arguments["a_scales"] *= row
    arguments["b_scales"] *= column
    SPARSE_FP8.verify(arguments)


@pytest.mark.parametrize(
    "change",
    [
        lambda vector: vector.flatten(),
        lambda vector: vector.reshape(-1, 1),
        lambda vector: vector.bfloat16(),
        lambda vector: vector.flatten()[0].expand(vector.shape),
        lambda vector: vector.flatten()[0],
    ],
    ids=["flat", "column", "bf16", "stride_0", "0-d"],
)
def test_scales_are_taken_as_users_hold_them(backend, change):
    arguments = SPARSE_FP8.build((7, 144, 288), backend.device)
    scales = {name: change(arguments[name]) for name in ("a_scales", "b_scales")}
    SPARSE_FP8.verify(arguments | scales | {"bias": arguments["bias"][None]})


@pytest.mark.gpu
def test_offsets_pass_32_bits(device):
    rows, k = 2**19 + 64, 8192
    last = SPARSE_INT8.build((64, 64, k), device)
    (expected,) = SPARSE_INT8.verify(last)

    def grown(tensor, axis, fill=0):
        shape = [rows if each == axis else size for each, size in enumerate(tensor.shape)]
        whole = tensor.new_full(shape, fill)
        whole.narrow(axis, rows - 64, 64).copy_(tensor)
        return whole

    wide = {name: grown(last[name], 0) for name in ("bt_nzs", "bias")}
    wide |= {name: grown(last[name], 1) for name in ("out", "b_scales")}
    wide["bt_meta"] = grown(last["bt_meta"], 1, 0x44)
    raw(wide["out"]).fill_(-1)
    oracles.assert_same(SPARSE_INT8.call(**last | wide)[0][:, -64:], expected)
    del wide
    tall = {name: grown(last[name], 0) for name in ("out", "a", "a_scales")}
    raw(tall["out"]).fill_(-1)
    oracles.assert_same(SPARSE_INT8.call(**last | tall)[0][-64:], expected)


def test_the_sparse_gemm_is_supported_from_ampere_on():
    answers = [OPS.cutlass_sparse_scaled_mm_supported(number) for number in (75, 80, 90, 120)]
    assert answers == [False, True, True, True]
