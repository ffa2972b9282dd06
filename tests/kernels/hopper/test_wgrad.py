"""The native kernels of a weight's gradient, and of its operands, past the edges of their tiles."""

import pytest
import torch

import qgemm
from tests.support.gradient_cases import GroupedGradient, GroupQuantizer, PickedQuantizer
from tests.support.operands import BF16, FP16, FP32, Draw, raw

pytestmark = pytest.mark.hopper


def verify_natively(case, shape, device):
    arguments = case.build(shape, device)
    assert [call.backend for call in qgemm.explain(case.verify, arguments).calls] == ["hopper"]


@pytest.mark.parametrize("writes", [(), ("out",)], ids=["new", "added"])
@pytest.mark.parametrize("out", [BF16, FP16, FP32])
@pytest.mark.parametrize(
    ("groups", "shape"),
    [(1, (1, 4, 8)), (5, (1501, 388, 264)), (500, (300, 132, 40)), (None, (1100, 1540, 1672))],
)
def test_gradients_match_the_oracle(device, groups, shape, out, writes):
    verify_natively(GroupedGradient("", out=out, groups=groups, writes=writes), shape, device)


def test_ends_are_clamped_between_the_one_before_and_the_tokens(device):
    x = Draw(0).normal(700, 136, dtype=BF16).to(device)

    def results(*ends):
        ends = torch.tensor(ends, device=device)
        parts = torch.ops.qgemm._quantize_groups(x, ends, "fp8_block", "up", False, False)
        columns = *parts[2:], "fp8_block", (1, 128)
        return *parts, torch.ops.qgemm._wgrad(FP32, *columns, *columns, len(x), ends)

    for wild, tame in zip(results(-5, 300, 100, 2**40), results(0, 300, 300, 700), strict=True):
        assert torch.equal(raw(wild.contiguous()), raw(tame.contiguous()))


@pytest.mark.parametrize("kind", [GroupQuantizer, PickedQuantizer])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("groups", "shape"), [(1, (1, 1, 8)), (300, (1501, 1, 264))])
def test_codes_in_groups_match_the_oracle(device, kind, dtype, groups, shape):
    verify_natively(kind("", "fp8_block", False, dtype, groups), shape, device)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_codes_of_every_magnitude_match_the_reference(device, dtype):
    """Every 16-bit value, in order along the rows and then along the columns."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(512, 128)
    for x in (every, every.t().contiguous()):
        pairs = (qgemm.quantize_dual(each, "fp8_block") for each in (x.to(device), x))
        for native, reference in zip(*pairs, strict=True):
            for part in ("data", "scales"):
                given, expected = (
                    getattr(each, part).cpu().float() for each in (native, reference)
                )
                torch.testing.assert_close(given, expected, rtol=0, atol=0, equal_nan=True)
