"""The dense Triton kernel under every tiling and split of K, and how one is chosen."""

import random

import numpy as np
import pytest
import torch

import qgemm
from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support.cases import CORE_GEMMS, each, shapes
from tests.support.operands import map_tensors, raw, verify_in_layout

pytestmark = pytest.mark.triton

# Ragged, and twice round the deepest pipeline. The interpreter has none.
LONG_K = 2704 if torch.cuda.is_available() else 656


@pytest.fixture(autouse=True)
def on_triton():
    with qgemm.backend("triton"), np.errstate(all="ignore"):
        yield


def kernels_of(case, arguments):
    (call,) = qgemm.explain(case.verify, arguments).calls
    return call.kernels


@each([*CORE_GEMMS, "fp8_promoted"])
@pytest.mark.parametrize(
    ("index", "m", "n"),
    [
        *((0, 21, 80), (1, 69, 80), (2, 69, 144), (3, 133, 144), (4, 133, 272)),
        *((5, 37, 80), (6, 69, 48), (7, 133, 80)),
    ],
)
def test_every_tiling_gives_the_product(device, case, index, m, n):
    arguments = case.build((m, n, LONG_K), device)
    with forced_tiling(index):
        verify_in_layout(case, arguments, "column_slice", device)


@each(CORE_GEMMS)
@pytest.mark.parametrize(("index", "parts"), [(0, 8), (1, 3), (2, 2), (7, 2)])
def test_parts_of_k_sum_to_the_product(device, case, index, parts):
    with forced_tiling(index, parts):
        kernels = kernels_of(case, case.build((21, 528 if index == 2 else 80, LONG_K), device))
    assert [kernel.partition(":")[0] for kernel in kernels] == ["dense_gemm", "reduce_splits"]


@pytest.mark.parametrize("parts", [1, 2])
def test_rows_that_two_tiles_compute_are_added_to_a_residual_once(device, parts):
    generator = torch.Generator().manual_seed(0)
    a, b, out = (
        torch.randint(-3, 4, shape, generator=generator).float()
        for shape in ((69, 512), (80, 512), (69, 80))
    )
    expected, out, one = out + a @ b.t(), out.to(device), torch.ones(1, device=device)
    a, b = (codes.to(device, torch.int8) for codes in (a, b))
    with forced_tiling(1, parts):
        qgemm.scaled_mm(a, b.t(), one, one, torch.float32, residual=out, out=out)
    assert torch.equal(out.cpu(), expected)


@each(["block_fp16"])
def test_without_dependent_launch_bare_parts_are_summed_by_reduce(monkeypatch, device, case):
    from qgemm._backends.triton.runtime import traits

    older = traits.of(device)._replace(dependent_launch=False)
    monkeypatch.setattr(traits, "of", lambda device: older)
    with forced_tiling(0, 3):
        assert kernels_of(case, case.build((21, 80, LONG_K), device))[1].startswith("fused_reduce")


@each(["int8_azp_token", "int8_gelu_tanh"])
def test_splitting_changes_no_bit_of_an_int8_product(device, case):
    """The parts are near 2^25 and cancel, so float32 would lose what is left of them."""
    arguments = case.build((3, 80, 4096), device)
    arguments["a"].bitwise_and_(3).add_(124)
    arguments["b"].bitwise_and_(3).add_(124)[2048:].neg_()
    with forced_tiling(0):
        (whole,) = case.verify(map_tensors(torch.clone, arguments))
    with forced_tiling(0, 2):
        assert torch.equal(*map(raw, (*case.verify(arguments), whole)))


@each(["fp8"])
@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize("layout", ["dense", "column_slice", "offset_by_one", "transposed"])
def test_rows_need_neither_start_nor_end_on_16_bytes(
    monkeypatch, device, case, descriptors, layout
):
    from qgemm._backends.triton.runtime import traits

    own = traits.of(device)
    given = own._replace(descriptors=own.descriptors and descriptors)
    monkeypatch.setattr(traits, "of", lambda device: given)
    with forced_tiling(1):
        verify_in_layout(case, case.build((69, 80, 139), device), layout, device)


@each(["int8"])
def test_one_row_may_stand_for_all(device, case):
    arguments = case.build((69, 80, 144), device)
    with forced_tiling(3):
        case.verify(arguments | {"a": arguments["a"][:1].expand(69, -1)})


@pytest.mark.gpu
@each(CORE_GEMMS)
@shapes((16, 2112, 7168), (2048, 4096, 2048))
def test_a_full_card_gives_the_product(device, case, shape):
    case.verify(case.build(shape, device))


def test_plans_fit_the_device_and_split_into_a_small_workspace():
    from qgemm._backends.triton.gemm import tilings
    from qgemm._backends.triton.runtime import traits

    choose, splits = random.Random(0), 0
    for _ in range(2000):
        device = choose.choice(list(traits.TABLE.values()))
        m, n, k = (int(2 ** choose.uniform(0, 17)) for _ in range(3))
        sums = choose.choice(["integer", "fast", "promoted", "blocks"])
        tiling, parts = tilings.choose(device, m, n, k, sums, not device.fp8)
        assert tiling.stages * (tiling.rows + tiling.columns) * tiling.step < device.shared_memory
        assert device.descriptors or not tiling.described
        assert sums == "blocks" or not tiling.paired
        if sums in ("promoted", "blocks"):
            assert tiling.step == 128 * (1 + tiling.paired) and 128 % tiling.columns == 0
        if parts > 1:
            splits += 1
            assert 4 * parts * m * n <= device.processors * 2**16
    assert splits > 20


def test_sparse_weights_are_expanded_once_for_up_to_128_tokens_within_the_same_workspace():
    from qgemm._backends.triton.gemm import tilings
    from qgemm._backends.triton.runtime import traits
    from qgemm._core.formats import FORMATS

    choose, splits = random.Random(0), 0
    for _ in range(2000):
        name, device = choose.choice(list(traits.TABLE.items()))
        m, n, k = (int(2 ** choose.uniform(0, 17)) for _ in range(3))
        tiling, parts = tilings.for_sparse(device, m, n, k, FORMATS["int8"])
        assert min(m, 64 if name == "ascend" else 128) <= tiling.rows <= max(2 * m, 16)
        assert 0 < tiling.stages * (tiling.rows + tiling.columns) * 128 < device.shared_memory
        assert tiling.rows * tiling.step <= device.largest_tile
        if parts > 1:
            splits += 1
            assert 4 * parts * m * n <= device.processors * 2**16
    assert splits > 20


@pytest.mark.parametrize(
    ("shape", "rows", "columns", "split"),
    [
        ((1, 28672, 4096), 16, 64, False),
        ((16, 1024, 16384), 16, 64, True),
        ((256, 4096, 4096), 128, 64, False),
        ((4096, 4096, 4096), 128, 256, False),
    ],
)
def test_tiles_grow_with_the_problem_and_only_few_tiles_split(shape, rows, columns, split):
    from qgemm._backends.triton.gemm import tilings
    from qgemm._backends.triton.runtime import traits

    tiling, parts = tilings.choose(traits.TABLE["hopper"], *shape, "fast", False)
    assert (tiling.rows, tiling.columns, parts > 1) == (rows, columns, split)
