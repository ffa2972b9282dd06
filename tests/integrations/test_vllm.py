"""qgemm beside vLLM's own binary, on the same inputs. They run where vLLM is installed."""

import importlib

import pytest
import torch

from tests.support import oracles
from tests.support.cases import BY_NAME, OPS, Gemm, each, shapes
from tests.support.fused.vllm_fused_cases import VLLM_FUSED, VLLM_NORMS, VLLM_OPTIONS
from tests.support.operands import BF16, FP16, INT8, map_tensors, raw

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]

SIZES = (
    (1, 4096, 4096),
    (16, 6144, 4096),
    (64, 1024, 14336),
    (200, 4096, 1024),
    (1500, 2048, 4096),
)


@pytest.fixture(scope="module")
def vllm():
    importlib.import_module("vllm._custom_ops")
    return torch.ops._C


def both_products(vllm, case, arguments):
    (ours,) = case.call(**arguments)
    theirs = torch.empty_like(ours)
    operands = [arguments[name] for name in ("a", "b", "a_scales", "b_scales")]
    if case.zero_points:
        rest = [arguments.get(name) for name in ("azp_adj", "azp", "bias")]
        vllm.cutlass_scaled_mm_azp(theirs, *operands, *rest)
    else:
        vllm.cutlass_scaled_mm(theirs, *operands, arguments.get("bias"))
    return ours, theirs


@each(
    [
        "int8",
        "int8_tensor",
        "int8_azp_token",
        Gemm("int8_bias", INT8, INT8, bias=BF16),
        Gemm("int8_azp", INT8, INT8, "tensor", out=FP16, bias=FP16, zero_points="tensor"),
        Gemm("int8_azp_no_bias", INT8, INT8, zero_points="token"),
    ]
)
@shapes(*SIZES)
def test_int8_products_are_the_same_bits(vllm, case, shape, device):
    oracles.assert_same(*both_products(vllm, case, case.build(shape, device)))


@each(["fp8", "fp8_tensor", "fp8_token_tensor", "block_fp16"])
@shapes(*SIZES)
def test_fp8_error_is_no_larger(vllm, case, shape, device):
    """Equal sums may round either way when scales are applied in another order: hence the 0.1%."""
    arguments = case.build(shape, device, exact=False)
    inputs = {name: value for name, value in arguments.items() if name != "out"}
    exact, _ = oracles.gemm(**inputs, block_scaled=case.a_scales == "block")
    ours, theirs = ((out.double() - exact).norm() for out in both_products(vllm, case, arguments))
    assert ours <= 1.001 * theirs


QUANTIZER_CALLS = {
    "static_fp8": ("static_scaled_fp8_quant", "result input scale", [None]),
    "static_fp8_token": ("static_scaled_fp8_quant", "result input scale", [None]),
    "tensor_fp8": ("dynamic_scaled_fp8_quant", "result input scale", []),
    "token_fp8": ("dynamic_per_token_scaled_fp8_quant", "result input scale", [None]),
    "token_fp8_fp32": ("dynamic_per_token_scaled_fp8_quant", "result input scale", [None]),
    "token_fp8_bounded": ("dynamic_per_token_scaled_fp8_quant", "result input scale scale_ub", []),
    "group_fp8": ("per_token_group_fp8_quant", "input output_q output_s", [128, False]),
    "group_fp8_64": ("per_token_group_fp8_quant", "input output_q output_s", [64, False]),
    "group_fp8_ue8m0": ("per_token_group_fp8_quant", "input output_q output_s", [128, True]),
    "static_int8": ("static_scaled_int8_quant", "result input scale", [None]),
    "static_int8_azp": ("static_scaled_int8_quant", "result input scale azp", []),
    "token_int8": ("dynamic_scaled_int8_quant", "result input scale", [None]),
    "token_int8_azp": ("dynamic_scaled_int8_quant", "result input scale azp", []),
}


@pytest.mark.parametrize("name", QUANTIZER_CALLS)
@shapes((1, 0, 4096), (300, 0, 7168))
def test_fp8_codes_are_equal_and_int8_codes_differ_only_at_ties(vllm, name, shape, device):
    case, (op, order, rest) = BY_NAME[name], QUANTIZER_CALLS[name]
    arguments = case.build(shape, device)
    theirs = map_tensors(torch.clone, arguments)
    if op == "per_token_group_fp8_quant":
        rest = [rest[0], 1e-10, -448.0, 448.0, rest[1], False, False]
    getattr(vllm, op)(*(theirs[key] for key in order.split()), *rest)
    codes, *others = case.call(**arguments)
    for key, ours in zip(case.writes[1:], others, strict=True):
        oracles.assert_same(ours, theirs[key])

    their_codes = theirs[case.writes[0]]
    if codes.dtype != INT8:
        assert torch.equal(raw(codes), raw(their_codes))
        return
    differs = codes != their_codes
    quotients = (arguments["input"].double() / arguments["scale"].double())[differs]
    assert ((codes.int() - their_codes.int()).abs() <= 1).all()
    assert ((quotients % 1 - 0.5).abs() <= 2**-21 * quotients.abs()).all()


@each(VLLM_NORMS)
@shapes((1, 0, 4096), (255, 0, 16384), (256, 0, 7168), (3000, 0, 5120), (3000, 0, 769))
def test_norms_have_vllms_bits(vllm, case, shape, device):
    m, n, k = shape
    shape = m, n, k - k % (case.group or 1)
    built = (case.build(shape, device, exact=False) for _ in range(2))
    ours, theirs = (
        case.call(ops=ops, **each) for ops, each in zip((OPS, vllm), built, strict=True)
    )
    for pair in zip(ours, theirs, strict=True):
        oracles.assert_same(*pair)


@each([case for case in VLLM_FUSED + VLLM_OPTIONS if case not in VLLM_NORMS])
@shapes((1, 0, 4096), (300, 0, 7168))
def test_other_fused_quantizers_round_where_vllms_do(vllm, case, shape, device):
    """An exponential's last bit moves a value across a tie now and then."""
    ours, theirs = (case.call(ops=ops, **case.build(shape, device)) for ops in (OPS, vllm))
    steps = (raw(ours[0]).to(INT8).int() - raw(theirs[0]).to(INT8).int()).abs()
    assert steps.max() <= 1 and steps.count_nonzero() <= 8 + steps.numel() // 2000
    for pair in zip(ours[1:], theirs[1:], strict=True):
        assert (~torch.isclose(*pair, 1e-5, 0)).sum() <= pair[0].numel() // 2000
