"""The quantizer ops, bit for bit against ml_dtypes."""

import pytest
import torch

from tests.support import oracles
from tests.support.cases import BY_NAME, CORE_QUANTIZERS, OPS, QUANTIZERS, each, shapes
from tests.support.operands import BF16, E4M3, FP32, Draw, is_poisoned, poisoned

WRITERS = [case for case in CORE_QUANTIZERS if case.writes]


def with_input(case, x, device):
    arguments = case.build((len(x), 0, x.shape[1]), device)
    arguments[case.tokens].copy_(x)
    return arguments


@each(QUANTIZERS)
@shapes((5, 0, 2304), (131, 0, 384))
def test_codes_and_scales_equal_the_oracles(backend, case, shape):
    case.verify(case.build(shape, backend.device))


def edge_rows(dtype):
    limits, steps = torch.finfo(dtype), torch.arange(256.0)
    ramp = torch.linspace(-1, 1, 256)
    above_448 = 448 * (1 + limits.eps / 1.75)  # 448 is 1.75 times a power of two
    rows = {
        "zeros": torch.zeros(256),
        "one value": torch.full((256,), 3.0),
        "one negative value": torch.full((256,), -0.7),
        "nearly one value": 1 + limits.eps * (steps % 2),
        "far from zero": 1000 + ramp,
        "denormals": ramp * limits.smallest_normal / 2,
        "largest": ramp * limits.max,
        "int8 ties": (steps - 127.5).clamp(-127, 127),
        "zero point ties": (steps + 0.5).where(steps % 255 != 0, steps),
        "fp8 ties": (17 + 2 * (steps % 8)).where(steps % 64 != 0, 448),
        "fp8 denormal ties": ((steps % 16 + 0.5) / 512).where(steps % 64 != 0, 448),
    }
    for power in (-9, 0, 5):
        rows[f"448 * 2^{power}"] = ramp * 448 * 2.0**power
        rows[f"an ulp above 448 * 2^{power}"] = ramp * above_448 * 2.0**power
    return torch.stack(list(rows.values())).to(dtype)


@each(QUANTIZERS)
def test_edge_values_get_the_oracles_codes(backend, case):
    rows = edge_rows(case.x)
    case.verify(with_input(case, rows, backend.device))
    # Where rows share a scale, the largest one hides the others.
    for row in rows[[0, 1, 5, 9]]:
        case.verify(with_input(case, row[None], backend.device))


@each(["static_fp8", "static_int8_azp"])
def test_every_bfloat16_value_rounds_to_nearest_even_and_saturates(backend, case):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16).view(64, 1024)
    arguments = with_input(case, x, backend.device)
    arguments["scale"].fill_(1)
    case.verify(arguments)


def test_every_e5m2_code_and_tie_is_reached(backend):
    case = BY_NAME["quantize_e5m2"]
    halves = torch.arange(0, 0x7B01, 16, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat([halves, -halves, torch.zeros(14)])[None]  # amax is 57344, so the scale is 1
    codes, _ = case.verify(with_input(case, x, backend.device))
    assert len(codes.view(torch.uint8).unique()) == 2 * 0x7C


@each(["token_fp8", "token_int8", "token_int8_azp", "group_fp8", "tensor_fp8"])
@pytest.mark.parametrize("value", [0.0, 3.0, -0.75])
def test_a_row_of_one_value_comes_back(backend, case, value):
    codes, scale, *azp = case.call(**with_input(case, torch.full((1, 128), value), backend.device))
    values = (codes.float() - (azp[0] if azp else 0)) * scale
    torch.testing.assert_close(values, torch.full_like(values, value), rtol=2**-22, atol=0)


@each(WRITERS)
def test_leading_axes_flatten_into_m(backend, case):
    arguments = case.build((6, 0, 256), backend.device)

    def split(tensor):
        """[2, 3, ...], laid out so that no view of it is a matrix."""
        return tensor.unflatten(0, (2, 3)).transpose(0, 1).contiguous().transpose(0, 1)

    stacked = {name: split(x) if len(x) == 6 else x for name, x in arguments.items()}
    case.check(arguments, [result.flatten(0, -2) for result in case.call(**stacked)])


@each(WRITERS)
def test_rows_past_the_inputs_are_untouched(backend, case):
    arguments = case.build((9, 0, 256), backend.device)
    arguments["input"] = arguments["input"][:5]
    results = case.call(**arguments)
    case.check(arguments, [result[:5] for result in results])
    assert all(is_poisoned(result[5:]) for result in results)


def test_the_per_tensor_op_writes_only_the_first_scale(backend):
    case = BY_NAME["tensor_fp8"]
    arguments = case.build((5, 0, 256), backend.device)
    codes, scale = case.call(
        **arguments | {"scale": poisoned(3, dtype=FP32, device=backend.device)}
    )
    case.check(arguments, [codes, scale[:1, None]])
    assert is_poisoned(scale[1:])


@each(["static_fp8", "static_int8_azp", "tensor_fp8", "token_fp8_bounded", "token_int8_azp"])
def test_scales_and_zero_points_may_drop_their_axes_of_one(backend, case):
    arguments = case.build((5, 0, 256), backend.device)
    case.call(**{name: tensor.squeeze() for name, tensor in arguments.items()})
    case.check(arguments, [arguments[name] for name in case.writes])


@pytest.mark.parametrize(
    ("scale_shape", "group_shape", "grid"),
    [
        ((16,), (1, -1), (16, 1)),
        ((16,), (-1, 1), (1, 16)),
        ((4,), (-1, 4), (1, 4)),
        ((2, 4), None, (2, 4)),
        ((2, 4), (8, 4), (2, 4)),
        ((), (-1, -1), (1, 1)),
    ],
)
def test_static_scales_cover_the_tiles_that_their_shape_says(
    backend, scale_shape, group_shape, grid
):
    draw = Draw()
    x, scale = draw.activations(16, 16, FP32), draw.scales(*scale_shape)
    codes = poisoned(16, 16, dtype=E4M3, device=backend.device)
    OPS.static_scaled_fp8_quant(codes, x.to(codes.device), scale.to(codes.device), group_shape)
    oracles.assert_same(codes, oracles.static_codes(x, scale.view(grid), E4M3))


def test_group_codes_keep_to_the_given_range(backend):
    given = BY_NAME["group_fp8"].build((5, 0, 256), backend.device)
    OPS.per_token_group_fp8_quant(*given.values(), 128, 0.0, -16.0, 224.0, False, True, True)
    x = given["input"].cpu().float().view(5, 2, 128)
    scales = x.abs().amax(2, keepdim=True) / 224
    oracles.assert_same(given["output_s"], scales[..., 0])
    oracles.assert_same(given["output_q"], (x / scales).clamp(-16, 224).to(E4M3).view(5, 256))
