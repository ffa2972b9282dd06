"""The Triton grouped kernel under each device's traits, which choose its tiles and its paths."""

from dataclasses import replace

import pytest

import qgemm
from tests.support.cases import each
from tests.support.expert_cases import GROUPED_FP8, MOE_BLOCK, MOE_FP8, Grouped
from tests.support.operands import E5M2

pytestmark = pytest.mark.triton


def kernels(monkeypatch, case, shape, device, **changes):
    """Verify `case` on a device whose traits have `changes`, and return what it launched."""
    from qgemm._backends.triton.runtime import traits

    changed = traits.of(device)._replace(**changes)
    monkeypatch.setattr(traits, "of", lambda device: changed)
    with qgemm.backend("triton"):
        (call,) = qgemm.explain(case.verify, case.build(shape, device)).calls
    return call.kernels


@each([Grouped("e5m2", E5M2), MOE_BLOCK])
def test_devices_without_fp8_decode_it(monkeypatch, device, case):
    launched = kernels(monkeypatch, case, (9, 80, 144), device, fp8=False)
    assert all(":decoded" in line for line in launched if "grouped_gemm" in line)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (GROUPED_FP8.with_sizes((257,)), (260, 272, 2048)),
        (replace(MOE_FP8, experts=1, topk=1), (130, 144, 2048)),
        (replace(MOE_BLOCK, experts=1, topk=1), (3, 96, 656)),
    ],
    ids=["grouped", "gated", "blocks"],
)
def test_the_tiles_for_long_sums(monkeypatch, device, case, shape):
    kernels(monkeypatch, case, shape, device, processors=1)


def test_one_token_is_not_sorted(monkeypatch, device):
    launched = kernels(monkeypatch, MOE_FP8, (1, 144, 160), device)
    assert len(launched) == 5
