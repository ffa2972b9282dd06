"""Long FP8 sums on every kernel that keeps them in the tensor cores between promotions."""

import pytest
import torch

import qgemm
from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, CODES, UNMIXED
from tests.support.operands import E4M3, E5M2, FP32
from tests.support.sparse_cases import compressed

pytestmark = pytest.mark.hopper

FAST_FP8 = [
    index
    for index, kernel in enumerate(CATALOGUE)
    if kernel.operands.name.startswith(("e4m3", "e5m2"))
    and not kernel.tile.promoted
    and index in UNMIXED
    and (not kernel.cutlass or kernel.output.name == "float32")
] or [0]


@pytest.fixture(params=FAST_FP8, ids="kernel{:03}".format)
def kernel(request):
    with tuning.pinned([request.param, tuning.ANY, tuning.ANY, 1]):  # K is not split
        yield CATALOGUE[request.param]


def multiply(a, b, kind, device):
    """`a @ b.T` in float32 from qgemm, and in float64 from torch. A sparse `b` is pruned first."""
    one, out = torch.ones(1, device=device), torch.empty(len(a), len(b), device=device)
    if kind == "sparse":
        b = (b.float() * (torch.arange(b.shape[1]) % 2)).to(b.dtype)
    a, b = a.to(device), b.to(device)
    if kind == "sparse":
        kept, meta = (each.to(device) for each in compressed(b))
        torch.ops.qgemm.cutlass_scaled_sparse_mm(out, a, kept, meta, one, one, None)
    elif kind == "grouped":
        ends = torch.tensor([len(a)], dtype=torch.int32, device=device)
        qgemm.grouped_mm(a, b[None].mT, one, one, offsets=ends, out_dtype=FP32, out=out)
    else:
        out = qgemm.scaled_mm(a, b.t(), one, one, FP32)
    return out.double(), a.double() @ b.double().t()


def kind_of(kernel):
    return "sparse" if kernel.tile.sparse else "grouped" if kernel.tile.grouped else "dense"


def operands(kernel, k, draw):
    """Two tiles each way, the second ragged."""
    sides = kernel.tile.tokens + 3, kernel.tile.channels + 8
    generator = torch.Generator().manual_seed(k)
    dtypes = CODES[kernel.operands.name]
    return [draw((n, k), generator=generator).to(t) for n, t in zip(sides, dtypes, strict=True)]


def positive(shape, generator):
    return torch.randn(shape, generator=generator).abs()


def small_integers(shape, generator):
    return torch.randint(4, shape, generator=generator).float()


@pytest.mark.parametrize("k", [4096, 9344, 65536])
def test_a_sum_of_positive_products_loses_under_two_percent(kernel, k, device):
    out, exact = multiply(*operands(kernel, k, positive), kind_of(kernel), device)
    assert (out / exact - 1).abs().max() < 0.02


@pytest.mark.parametrize("k", [1024, 1040, 2048, 2064, 3088, 32768])
def test_promotion_keeps_every_bit_of_a_sum_of_integers(kernel, k, device):
    out, exact = multiply(*operands(kernel, k, small_integers), kind_of(kernel), device)
    assert torch.equal(out, exact)


@pytest.mark.parametrize("at", [1, 3001, 8191])
def test_a_nan_or_an_infinity_reaches_its_own_row_alone(kernel, at, device):
    a, b = operands(kernel, 8192, small_integers)
    a, b = a.float(), (b.float() + 1).to(b.dtype)
    dtype = CODES[kernel.operands.name][0]
    a[1, at] = torch.nan
    a[2, at] = torch.inf if dtype == E5M2 else 0
    out, exact = multiply(a.to(dtype), b, kind_of(kernel), device)
    torch.testing.assert_close(out, exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["dense", "sparse", "grouped"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 2**21), (256, 256, 2**18), (2048, 4096, 4096)])
def test_the_planner_s_own_choice_keeps_to_the_bound(kind, m, n, k, device):
    generator = torch.Generator().manual_seed(0)
    a, b = (positive((rows, k), generator).to(E4M3) for rows in (m, n))
    out, exact = multiply(a, b, kind, device)
    assert (out / exact - 1).abs().max() < 0.02
