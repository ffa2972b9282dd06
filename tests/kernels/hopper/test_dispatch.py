"""Which calls the native library serves itself, and what it hands to Python."""

import pytest
import torch

import qgemm
from qgemm import _backends
from tests.support import oracles
from tests.support.cases import BY_NAME, EVERY, each, shapes
from tests.support.operands import map_tensors, place

pytestmark = pytest.mark.hopper

SHAPE = (20, 272, 400)
VLLM_CALLS = [
    *("fp8", "fp8_tensor", "int8", "int8_azp_tensor", "int8_azp_token", "block", "e5m2"),
    *("static_fp8", "static_int8_azp", "tensor_fp8", "token_fp8", "token_fp8_bounded"),
    *("token_int8", "token_int8_azp", "group_fp8", "group_fp8_64", "group_fp8_ue8m0"),
]


@each([*VLLM_CALLS, "linear_fp8", "linear_fp8_gelu", "linear_int8", "linear_block"])
def test_a_canonical_call_runs_no_python(case, device, monkeypatch):
    monkeypatch.setattr(_backends, "select", lambda *_: pytest.fail("the call reached Python"))
    case.verify(case.build(SHAPE, device))


@each(EVERY)
@shapes(SHAPE, (3, 40, 100))
def test_both_routes_give_the_same_bits(case, shape, device):
    """The quantizers' rules and the test of a canonical call are written in both languages."""
    direct = case.call(**case.build(shape, device, exact=False))
    with _backends.through_python():
        diverted = case.call(**case.build(shape, device, exact=False))
    for one, other in zip(direct, diverted, strict=True):
        oracles.assert_same(one, other)


@each(["fp8", "int8_azp_token", "block", "linear_fp8"])
def test_a_view_that_needs_a_copy_still_gets_a_native_kernel(case, device):
    arguments = map_tensors(lambda tensor: place(tensor, "transposed"), case.build(SHAPE, device))
    (call,) = qgemm.explain(case.verify, arguments).calls
    assert call.backend == "hopper"
    assert "_gemm #" in call.kernels[-1]


@pytest.mark.parametrize("name", ["fp8", "block", "linear_fp8", "linear_block"])
@shapes((2, 1024, 8192), (600, 2048, 1024))
def test_a_call_takes_no_more_memory_than_its_result_and_codes(name, shape, device):
    case, (m, n, k) = BY_NAME[name], shape
    arguments = case.build(shape, device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    case.call(**arguments)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert extra <= (0 if case.writes else 2 * m * n + m * k + 4 * m * k // 128)


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize(
    "shape", [(1, 8), (700, 4096), (300, 14336), (2, 65536), (2, 65544)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_long_rows_get_the_oracle_s_codes_in_every_size_of_cta(format, shape, dtype, device):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    quantized = qgemm.quantize(x, format)
    codes, scales = oracles.tile_codes(x, quantized.data.dtype)
    oracles.assert_same(quantized.data, codes)
    oracles.assert_same(quantized.scales, scales)
