"""vLLM's norm ops add their squares as vLLM's kernels do, which numpy models a thread at a time."""

import contextlib
from functools import reduce

import numpy as np
import pytest
import torch

import qgemm
from qgemm._core import invariance
from tests.support import oracles
from tests.support.cases import each, shapes
from tests.support.fused.fused_cases import EPS
from tests.support.fused.vllm_fused_cases import VLLM_NORMS, VllmNorm
from tests.support.operands import E4M3, FP32

STATIC, ADD = VllmNorm("static", "static", FP32), VllmNorm("add", "static", FP32, residual=True)
TOKEN, BLOCK = VllmNorm("token", x=FP32, residual=True), VllmNorm("block", 128, FP32)
ROWS, PROBES = 8, 256


def model_sum(row, width, threads, paired):
    sums = np.zeros(threads, np.float32)
    for index, run in enumerate(np.square(row).reshape(-1, width)):
        for term in [reduce(np.add, run[::2] + run[1::2])] if paired else run:
            sums[index % threads] += term
    for _ in range(5):
        sums = sums[::2] + sums[1::2]
    return reduce(np.add, sums)


def telling_rows(k):
    """Ones, and then the same values in another order in each row. Every square is exact.

    One is so large that the others' squares are about half the last bit of a sum.
    """
    random = np.random.default_rng(k)
    values = random.integers(32, 72, k - PROBES) / 64
    values[0] = 4096
    rows = [np.append(np.ones(PROBES), random.permutation(values)) for _ in range(ROWS)]
    return np.stack(rows).astype(np.float32)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("case", "k", "tokens", "invariant", "order"),
    [
        (STATIC, 4608, 255, False, (4, 1024, False)),
        (STATIC, 2050, 256, False, (2, 256, False)),
        (STATIC, 2051, 256, True, (1, 1024, False)),
        (ADD, 4608, 256, False, (8, 256, True)),
        (ADD, 776, 255, False, (8, 1024, True)),
        (ADD, 2052, 256, False, (1, 256, False)),
        (ADD, 2048, 256, True, (1, 1024, False)),
        (TOKEN, 4608, 999, False, (4, 1024, False)),
        (TOKEN, 2050, 1, False, (1, 1024, False)),
        (BLOCK, 4608, 256, False, (4, 512, False)),
        (BLOCK, 4608, 257, False, (4, 256, False)),
        (BLOCK, 4608, 257, True, (4, 512, False)),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_triton_adds_in_vllms_order(case, k, tokens, invariant, order, device, monkeypatch):
    planned = invariance.planned  # a few rows stand for the batch, which would take minutes
    monkeypatch.setattr(invariance, "planned", lambda _: planned(tokens))
    rows = telling_rows(k)
    means = np.array([model_sum(row, *order) for row in rows]) / np.float32(k) + np.float32(EPS)
    factors = torch.tensor(means, device=device).rsqrt().cpu()[:, None]

    # The ones become neighbouring floats around a tie of FP8, so their codes spell out the factor.
    x, weight = torch.tensor(rows), torch.zeros(k)
    weight[:PROBES] = 17 / factors[0] * (1 + (torch.arange(PROBES) - PROBES // 2) * 2.0**-23)
    values = x * factors * weight
    arguments = case.build((ROWS, 0, k), device) | {"weight": weight.to(device)}
    arguments["input"].copy_(x / 2 if case.residual else x)
    if case.residual:
        arguments["start"].copy_(x / 2)
    arguments["scale"].fill_(1)
    with (
        qgemm.backend("triton"),
        qgemm.batch_invariant() if invariant else contextlib.nullcontext(),
    ):
        codes, *others = case.call(**arguments)

    if case.scaling == "static":
        oracles.assert_same(codes.cpu(), values.to(E4M3))
    else:
        amax = values[:, : case.group].amax(1)
        oracles.assert_same(others[0][:, 0].cpu(), amax / torch.full_like(amax, 448))


@pytest.mark.hopper
@each(VLLM_NORMS)
@shapes((255, 0, 16384), (256, 0, 7168), (3000, 0, 5120), (3000, 0, 776))
@pytest.mark.parametrize("mode", [contextlib.nullcontext, qgemm.batch_invariant])
def test_the_native_kernels_have_tritons_bits(case, shape, mode, device):
    with mode():
        native = case.call(**case.build(shape, device, exact=False))
        with qgemm.backend("triton"):
            portable = case.call(**case.build(shape, device, exact=False))
    for pair in zip(native, portable, strict=True):
        oracles.assert_same(*pair)
