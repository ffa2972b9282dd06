"""The arithmetic of the scaled GEMM, and the forms that its arguments may take."""

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.cases import BY_NAME, CORE_GEMMS, GEMMS, OPS, Gemm, each, shapes
from tests.support.operands import BF16, FP16, FP32, Draw, poisoned, raw, to_device

SMALL = (7, 144, 272)


@each(GEMMS)
@shapes(SMALL, (150, 272, 400))
def test_gemm_follows_its_formula(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(GEMMS)
def test_random_codes_stay_within_the_rounding_bound(backend, case):
    case.verify(case.build(SMALL, backend.device, exact=False))


@each(CORE_GEMMS)
def test_many_tiles_each_land_in_their_place(backend, case):
    case.verify(case.build((1290, 272, 48), backend.device))


@each(["int8_azp_token"])
@shapes(SMALL, (150, 272, 400))
def test_int8_bits_are_those_of_the_fused_or_the_unfused_formula(backend, case, shape):
    given = case.arguments(*shape, Draw())
    total = given["a"].long() @ given["b"].long() - given["azp"][:, None] * given["azp_adj"]
    scaled, row, bias = given["b_scales"] * total.float(), given["a_scales"], given["bias"]
    unfused = (row * scaled + bias.float()).to(BF16)
    fused = (row.double() * scaled.double() + bias.double()).float().to(BF16)
    (out,) = case.call(**to_device(given, backend.device))
    assert torch.equal(out.cpu(), fused) or torch.equal(out.cpu(), unfused)


@each(["fp8", "e5m2"])
def test_every_code_keeps_its_value(backend, case):
    arguments = case.build((256, 16, 16), backend.device)
    raw(arguments["a"]).zero_()[:, 0] = torch.arange(256, device=backend.device)
    case.verify(arguments)


@each(CORE_GEMMS)
@pytest.mark.parametrize(("a_factor", "b_factor"), [(-1, 1), (0, -1), (1e-30, 1e30), (1e30, 1e-30)])
def test_scales_may_be_negative_zero_or_far_apart(backend, case, a_factor, b_factor):
    arguments = case.build(SMALL, backend.device)
    arguments["a_scales"] *= a_factor
    arguments["b_scales"] *= b_factor
    case.verify(arguments)


def test_bias_is_not_rounded_before_it_is_added(backend):
    case = BY_NAME["fp8_promoted"]
    arguments = case.build(SMALL, backend.device)
    value, _ = oracles.gemm(*(arguments[name] for name in ("a", "b", "a_scales", "b_scales")))
    arguments["bias"] = -value[0].float()  # row 0 cancels, but for what rounding the bias loses
    case.verify(arguments)


def column(tensor):
    return tensor.reshape(-1, 1)


def row(tensor):
    return tensor.reshape(1, -1)


@pytest.mark.parametrize(
    ("case", "name", "form"),
    [
        ("fp8", "a_scales", torch.flatten),
        ("fp8", "a_scales", torch.Tensor.bfloat16),
        ("fp8", "b_scales", torch.flatten),
        ("fp8", "b_scales", column),
        ("fp8", "b_scales", torch.Tensor.half),
        ("fp8", "bias", row),
        ("fp8_promoted", "bias", torch.Tensor.double),
        ("fp8_tensor", "a_scales", torch.squeeze),
        ("fp8_tensor", "b_scales", torch.squeeze),
        ("int8_azp_token", "azp", column),
        ("int8_azp_token", "azp_adj", row),
        ("block", "a_scales", torch.Tensor.contiguous),
        ("block", "b_scales", torch.Tensor.contiguous),
        ("block", "b_scales", torch.Tensor.bfloat16),
    ],
)
def test_other_forms_of_an_argument_mean_the_same(backend, case, name, form):
    arguments = BY_NAME[case].build(SMALL, backend.device)
    BY_NAME[case].verify(arguments | {name: form(arguments[name])})


@each(CORE_GEMMS)
def test_leading_axes_flatten_into_m(backend, case):
    arguments = case.build((6, 144, 272), backend.device)
    (expected,) = case.verify(arguments)
    per_row = {"a", "a_scales", "azp"} & set(arguments)
    batched = arguments | {name: arguments[name].unflatten(0, (2, 3)) for name in per_row}
    oracles.assert_same(qgemm.scaled_mm(**batched | {"out": None}), expected.view(2, 3, -1))

    # No view of this `out` is a matrix.
    out = poisoned(3, 2, 144, dtype=BF16, device=backend.device).transpose(0, 1)
    assert qgemm.scaled_mm(**batched | {"out": out}) is out
    oracles.assert_same(out, expected.view(2, 3, -1))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_out_dtype_sets_the_result_dtype(device, dtype):
    case = Gemm("plain", out=dtype)
    arguments = case.build(SMALL, device)
    result = qgemm.scaled_mm(**arguments | {"out": None}, out_dtype=dtype)
    assert result.dtype == dtype
    case.check(arguments, [result])


@each(["fp8", "int8"])
def test_autocast_changes_nothing(backend, case):
    arguments = case.build(SMALL, backend.device, exact=False)
    with torch.autocast(backend.device.type, BF16):
        case.verify(arguments)


LONG = (3, 16, 65536)


@each(["fp8_promoted", "block"])
def test_promoted_sums_of_positive_codes_do_not_stall(backend, case):
    arguments = case.build(LONG, backend.device, exact=False)
    for name in "ab":
        raw(arguments[name]).bitwise_and_(0x7F)
    case.verify(arguments)


def test_a_long_fp8_sum_is_exact_while_it_fits_the_tensor_cores(backend):
    case = BY_NAME["fp8"]
    arguments = case.build(LONG, backend.device)
    arguments["a"].copy_((Draw().integers(0, 63, LONG[0], LONG[2]) == 0).float())
    arguments["b"].copy_(torch.ones(1))
    case.verify(arguments)


@pytest.mark.parametrize(("case", "k"), [("int8", 131071), ("int8_azp_token", 65793)])
def test_int8_sums_are_exact_up_to_the_longest_k_and_refused_past_it(backend, case, k):
    case = BY_NAME[case]
    arguments = case.build((3, 16, k), backend.device)
    arguments["a"].fill_(-128)
    arguments["b"].fill_(-128)
    if case.zero_points:
        arguments["azp"].fill_(127)
        arguments["azp_adj"].fill_(-128 * k)
    case.verify(arguments)
    with pytest.raises(ValueError, match=f"K must be at most {k}"):
        case.call(**case.build((3, 16, k + 1), backend.device))


def test_supported_capabilities_start_at_80():
    for op in (OPS.cutlass_scaled_mm_supports_fp8, OPS.cutlass_scaled_mm_supports_block_fp8):
        assert [op(capability) for capability in (75, 80, 90, 120)] == [False, True, True, True]
