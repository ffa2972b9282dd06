"""Long FP8 sums under every tiling, which must leave the tensor cores every 1024 of K."""

import re

import pytest
import torch

import qgemm
from tests.kernels.triton.forced_tiling import forced_tiling
from tests.support.operands import E4M3, E5M2, FP32
from tests.support.sparse_cases import compressed

pytestmark = pytest.mark.triton

ON_GPU = torch.cuda.is_available()
# A kind of GEMM, its rows, and for a dense or a sparse one the index of its tiling and its splits.
PATHS = [
    *(("dense", 21, index, 1) for index in range(5)),
    ("dense", 21, 0, 2),
    ("sparse", 21, 0, 1),
    ("sparse", 21, 3, 1),
    *(("grouped", m, 0, 1) for m in (3, 40, 131)),
]
each_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: "-".join(map(str, path)))


def multiply(path, k, draw, device, dtype=E4M3):
    """`a @ b.T` in float32 from qgemm and in float64 from torch, and the kernels launched."""
    kind, m, index, splits = path
    generator = torch.Generator().manual_seed(k)
    a, b = (draw((rows, k), generator) for rows in (m, 272 if ON_GPU else 16))
    b = b * (torch.arange(k) % 2) if kind == "sparse" else b
    a, b = a.to(dtype).to(device), b.to(E4M3).to(device)
    one, out = torch.ones(1, device=device), torch.empty(m, len(b), device=device)

    def call():
        if kind == "sparse":
            kept, meta = (each.to(device) for each in compressed(b))
            torch.ops.qgemm.cutlass_scaled_sparse_mm(out, a, kept, meta, one, one, None)
        elif kind == "grouped":
            ends = torch.tensor([m], device=device)
            qgemm.grouped_mm(a, b[None].mT, one, one, offsets=ends, out_dtype=FP32, out=out)
        else:
            out.copy_(qgemm.scaled_mm(a, b.t(), one, one, FP32))

    with qgemm.backend("triton"), forced_tiling(index, splits):
        (explained,) = qgemm.explain(call).calls
    return out.double(), a.double() @ b.double().t(), explained.kernels


def small_integers(shape, generator):
    return torch.randint(4, shape, generator=generator).float()


@each_path
@pytest.mark.parametrize("k", [1040, 2048, 2064, 3088, 32768] if ON_GPU else [2064])
def test_no_run_is_longer_than_1024_and_promotion_loses_no_bit(device, path, k):
    out, exact, kernels = multiply(path, k, small_integers, device)
    assert torch.equal(out, exact)
    (gemm,) = (kernel for kernel in kernels if "_gemm:" in kernel)
    settings = dict(re.findall(r"(\w+)=(\w+)", gemm))
    if settings["mma"] == "e4m3":
        steps = int(settings.get("promote", -(-k // (int(settings["step"]) * path[3]))))
        assert steps * int(settings["step"]) <= 1024


@pytest.mark.gpu
@each_path
@pytest.mark.parametrize("k", [4096, 65536])
def test_a_sum_of_positive_terms_loses_under_two_percent(device, path, k):
    def positive(shape, generator):
        return torch.randn(shape, generator=generator).abs()

    out, exact, _ = multiply(path, k, positive, device)
    assert (out / exact - 1).abs().max() < 0.02


@pytest.mark.parametrize("index", [3, 4])
def test_an_infinity_or_a_nan_outlasts_promotion(device, index):
    def draw(shape, generator):
        values = small_integers(shape, generator) + 1
        if shape[0] == 21:
            values[1, 5], values[2, 5] = torch.inf, torch.nan
        return values

    out, exact, _ = multiply(("dense", 21, index, 1), 2064, draw, device, E5M2)
    torch.testing.assert_close(out, exact, rtol=0, atol=0, equal_nan=True)
