"""Each step of `reduce`, against float64 and ml_dtypes."""

import dataclasses
import random

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.cases import OPS, each
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, Draw, raw
from tests.support.reduce_cases import (
    COMBINE,
    FNUZ,
    LIMITS,
    REDUCE_MX,
    Reduce,
    exact_terms,
    flex_statistics,
    mx_codes,
    stored,
)

dims = pytest.mark.parametrize("dim", [0, 1, 2])
fp8 = pytest.mark.parametrize("dtype", [E4M3, E5M2, FNUZ], ids=str)


def one_term(values, device):
    """A tensor whose sum over axis 0 is the matrix `values`."""
    return values[None].to(device)


@dims
@pytest.mark.parametrize("shape", [(5, 600, 8), (3, 70, 150), (37, 3, 2)], ids=str)
def test_every_axis_is_summed_however_long(backend, dim, shape):
    case = Reduce("plain", dim, FP32 if dim else BF16, FP32)
    case.verify(case.build(shape, backend.device))


@pytest.mark.parametrize("dim", [-1, -2, -3])
def test_the_defaults_are_those_of_torch_sum(backend, dim):
    x = Draw().integers(-7, 7, 4, 8, 16).to(backend.device, BF16)
    y, y_mxscale = qgemm.reduce(x, dim)
    oracles.assert_same(y, x.sum(dim))
    assert y_mxscale is None


@pytest.mark.parametrize(
    ("dim", "mask", "scale"),
    [
        (0, "mnk", "k"),
        (0, "n", "mnk"),
        (1, "m", "nk"),
        (1, "", "m"),
        (2, "k", "mn"),
        (2, "mn", "k"),
    ],
)
def test_masks_and_scales_broadcast_by_size_by_stride_and_by_rank(backend, dim, mask, scale):
    case = Reduce("broadcast", dim, mask=mask, scale=scale, writes=())
    arguments = case.build((5, 48, 6), backend.device, seed=3)
    case.verify(arguments)
    for respell in (lambda t: t.expand_as(arguments["x"]), lambda t: t.squeeze(0).squeeze(0)):
        changes = {name: respell(arguments[name]) for name in ("mask", "scale")}
        case.check(arguments, case.call(**arguments | changes))


@pytest.mark.parametrize(("mask", "scale"), [(torch.int64, BF16), (FP32, FP16)], ids=str)
def test_any_mask_value_but_zero_keeps_its_element(backend, mask, scale):
    arguments = COMBINE.build((5, 48, 6), backend.device)
    # Neither has a bit set in its lowest byte.
    arguments["mask"] = arguments["mask"].to(mask) * (0.5 if mask.is_floating_point else -(2**40))
    COMBINE.verify(arguments | {"scale": arguments["scale"].to(scale)})


@each(
    [
        COMBINE,
        Reduce("each", 0, E5M2, FP32, "mnk", "mnk", True),
        Reduce("mx", 1, E4M3, FP32, "mk", "m", True),
    ]
)
def test_what_the_mask_drops_may_be_nan(backend, case):
    arguments = case.build((5, 70, 6), backend.device)
    arguments["mask"].select(case.dim, 2).fill_(False)
    clean = {name: tensor.clone() for name, tensor in arguments.items()}
    for name in {"x", "scale", "x_mxscale"} & set(arguments):
        if arguments[name].shape[case.dim] > 1:
            raw(arguments[name]).select(case.dim, 2).fill_(255 if name == "x_mxscale" else -1)
    case.check(clean, case.call(**arguments))


def test_an_infinite_scale_makes_no_nan_of_the_lanes_past_the_edge(backend):
    x, infinity = (
        torch.full(s, v, device=backend.device) for s, v in (((3, 2, 16), 1.0), ((), torch.inf))
    )
    y, _ = qgemm.reduce(x, 0, scale=infinity, x_flex=qgemm.InFlexData(scale=infinity))
    assert y.isposinf().all()


@dims
def test_random_values_are_summed_in_float32_and_rounded_once(backend, dim):
    draw = Draw(dim)
    x, scale = draw.normal(9, 10, 48, dtype=BF16), draw.normal(9, 10, 1)
    y, _ = qgemm.reduce(x.to(backend.device), dim, scale=scale.to(backend.device))
    terms = exact_terms(x, scale=scale)
    error = x.shape[dim] * oracles.ROUNDOFF * terms.abs().sum(dim)
    oracles.assert_rounded_once(y.cpu(), terms.sum(dim), error)


@pytest.mark.parametrize("seed", range(8))
def test_drawn_options_and_shapes(backend, seed):
    pick = random.Random(seed)
    dim, y_mx = pick.randrange(3), pick.random() < 0.4
    x, y = pick.choice(list(LIMITS)), pick.choice([E4M3, E5M2] if y_mx else list(LIMITS))
    mask, scale = pick.choices([None, "m", "k", "n", "mk", "nk", "mnk"], k=2)
    x_mx, flex = dim < 2 and pick.random() < 0.5, pick.random() < 0.5
    case = Reduce("drawn", dim, x, y, mask, scale, x_mx, y_mx, flex)
    shape = (pick.randint(1, 9), pick.randint(1, 150), pick.randint(1, 70))
    case.verify(case.build(shape, backend.device, seed))


@fp8
def test_every_code_under_every_mx_scale_is_read(backend, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    x, scales = codes.expand(1, 256, 256), codes.view(1, 256, 1).expand(1, 256, 8)
    y, _ = qgemm.reduce(
        x.to(backend.device),
        0,
        x_mxscale=scales.to(backend.device).view(torch.float8_e8m0fnu),
        x_flex=qgemm.InFlexData(dtype),
        y_dtype=FP32,
        y_has_mx=False,
    )
    oracles.assert_same(y, (exact_terms(x.view(dtype), x_mxscale=scales)[0] + 0.0).float())


def test_mx_scales_in_give_mx_scales_out(backend):
    arguments = REDUCE_MX.build((5, 100, 3), backend.device)
    REDUCE_MX.check(arguments, qgemm.reduce(dim=0, **arguments))


@fp8
def test_mx_output_at_the_edges_of_its_rule(backend, dtype):
    amax = LIMITS[dtype] * 2.0 ** torch.tensor([-149.0, -140, -127, -126, -20, 0, 1, 100])
    special = torch.tensor([0, 2.0**-149, LIMITS[FP32], torch.inf, -torch.inf, torch.nan])
    above, below = (amax.nextafter(torch.tensor(side)) for side in (torch.inf, 0.0))
    values = Draw().integers(-32, 32, 30, 112) / 32  # many are ties
    values[:, 32:64] *= torch.cat([amax, above, below, special[:3], torch.ones(3)])[:, None]
    values[:, 40] = torch.cat([amax, above, -below, special])
    values += 0.0
    results = qgemm.reduce(one_term(values, backend.device), 0, y_dtype=dtype, y_has_mx=True)
    for result, expected in zip(results, mx_codes(values, dtype), strict=True):
        oracles.assert_same(result, expected)


@fp8
def test_every_bfloat16_is_rounded_to_fp8_and_saturates(backend, dtype):
    values = torch.arange(2**16).short().view(BF16).view(64, -1)
    y, _ = qgemm.reduce(one_term(values, backend.device), 0, y_dtype=dtype)
    oracles.assert_same(y, stored(values.float() + 0.0, dtype))


def flex_data(device, expected=None, actual=0.0, checksum=0):
    scalars = ((expected, FP32), (actual, FP32), (checksum, torch.int32))
    tensors = (None if v is None else torch.tensor(v, dtype=t, device=device) for v, t in scalars)
    return qgemm.OutFlexData(None, *tensors)


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
def test_flexpoint_measures_against_each_types_limit(backend, dtype):
    case = Reduce("flex", 0, FP32, dtype, flex=True)
    case.verify(case.build((5, 600, 3), backend.device))


@dims
@pytest.mark.parametrize(("shape", "batches"), [((6, 40, 3), 3), ((6, 6, 6), 6), ((2, 5, 9001), 2)])
def test_each_batch_of_rows_has_its_own_scales_and_statistics(backend, dim, shape, batches):
    case = Reduce("batches", dim, FNUZ, E4M3, mask="mk", flex=True, batches=batches)
    case.verify(case.build(shape, backend.device))


def test_one_flexpoint_tensor_may_have_batches_and_any_stride(backend):
    values, actual = Draw().normal(6, 48), torch.zeros(3, 2, device=backend.device)
    flex = dataclasses.replace(flex_data(backend.device, 2.0), actual_scale=actual[:, :1])
    assert flex.is_per_batch and not qgemm.InFlexData(scale=flex.expected_scale).is_per_batch
    y, _ = qgemm.reduce(one_term(values, backend.device), 0, y_flex=flex)
    oracles.assert_same(y, values / 2)
    oracles.assert_same(flex.checksum_scale, flex_statistics(values, FP32)[1][0])
    wanted = torch.cat([flex_statistics(batch, FP32)[0] for batch in values.chunk(3)])
    oracles.assert_same(actual, torch.stack([wanted, 0 * wanted], 1))


def test_flexpoint_only_raises_the_scale_and_adds_to_the_checksum(backend):
    values = Draw().normal(5, 48)
    flex = flex_data(backend.device, 1.0, actual=3.0, checksum=2**31 - 1)
    qgemm.reduce(one_term(values, backend.device), 0, y_dtype=FP16, y_flex=flex)
    assert flex.actual_scale.item() == 3
    assert flex.checksum_scale.item() == (flex_statistics(values, FP16)[1] + (2**31 - 1)).item()


@pytest.mark.parametrize(
    ("value", "scale"), [(0, 1e-30), (torch.nan, torch.inf), (-torch.inf, torch.inf)]
)
def test_the_actual_scale_of_zeros_and_of_bad_values(backend, value, scale):
    values, flex = torch.zeros(5, 48), flex_data(backend.device, 1.0)
    values[3, 7] = value
    qgemm.reduce(one_term(values, backend.device), 0, y_dtype=FP16, y_flex=flex)
    oracles.assert_same(flex.actual_scale, torch.tensor(scale))


@pytest.mark.parametrize(("saturate", "largest"), [(True, 65472), (False, torch.inf)])
def test_saturation_clamps_after_the_division_and_keeps_nan(backend, saturate, largest):
    values = torch.zeros(5, 48)
    values[0, :5] = torch.tensor([4e4, -4e4, torch.inf, torch.nan, 3])
    y, _ = qgemm.reduce(
        one_term(values, backend.device),
        0,
        y_dtype=FP16,
        y_flex=flex_data(backend.device, 0.5),
        y_flex_saturate_inf=saturate,
    )
    expected = torch.tensor([largest, -largest, largest, torch.nan, 6], dtype=FP16)
    oracles.assert_same(y[0, :5], expected)


def test_bytes_are_viewed_as_the_flex_types(backend):
    case = Reduce("bytes", 0, E5M2, E4M3, writes=())
    arguments = case.build((5, 48, 3), backend.device)
    flex = {"x_flex": qgemm.InFlexData(E5M2), "y_flex": qgemm.OutFlexData(E4M3)}
    case.check(arguments, qgemm.reduce(raw(arguments["x"]), 0, **flex)[:1])
    given = torch.empty(5, 48, dtype=torch.uint8, device=backend.device)
    assert qgemm.reduce(raw(arguments["x"]), 0, y=given, **flex)[0] is given
    case.check(arguments, [given.view(E4M3)])


@pytest.mark.parametrize("dim", [0, 2])
def test_a_long_sum_of_few_results_takes_every_step(backend, dim):
    case = Reduce("long", dim, y=E4M3, mask="k", scale="mk", y_mx=True, flex=True)
    arguments = case.build((2, 33, 9001), backend.device)
    (call,) = qgemm.explain(case.verify, arguments).calls
    assert backend.name == "reference" or len(call.kernels) > 1


def test_the_op_is_the_function_without_callbacks(backend):
    case = dataclasses.replace(REDUCE_MX, mask="mk", flex=True)
    arguments = case.build((5, 100, 3), backend.device)
    flex = flex_data(backend.device, actual=[0.0], checksum=[0])
    statistics = {"actual_scale": flex.actual_scale, "checksum_scale": flex.checksum_scale}
    case.check(arguments, (*OPS.reduce(dim=-3, **arguments, **statistics), *statistics.values()))
    assert OPS.reduce(arguments["x"], 0)[1] is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 3}, "^dim is 3"),
        ({"dim": 2, "x_mxscale": (2, 3, 2)}, "^dim is the last axis"),
        ({"x_mxscale": (2, 3, 1)}, r"^x_mxscale has shape.*\(2, 3, 2\)"),
        ({"x_mxscale": (2, 3, 2), "y_dtype": BF16}, "^y has dtype.*y_has_mx"),
        ({"x": (6, 40)}, "^x has shape.*rank 3"),
        ({"mask": (2, 3)}, "^mask has shape.*broadcasts"),
        ({"mask": (1, 2, 3, 40)}, "^mask has shape"),
        ({"y": (3, 40)}, r"^y has shape.*\(2, 40\)"),
        ({"y": (2, 40), "y_dtype": FP32}, "^y has dtype.*as y_dtype is"),
        ({"y_dtype": torch.int32}, "^y_dtype is torch.int32"),
        ({"x_flex": qgemm.InFlexData()}, "^x has dtype torch.uint8.*x_flex.dtype"),
        ({"x_flex": qgemm.InFlexData(FP16)}, "^x_flex.dtype is torch.float16"),
        ({"y_flex": qgemm.OutFlexData(E4M3, torch.ones(3))}, "^expected_scale has shape.*2 rows"),
        ({"x_flex": qgemm.InFlexData(E4M3, torch.ones(1, 2))}, "^x_flex.scale has shape"),
        (
            {"x": (6, 3, 40), "y_flex": qgemm.OutFlexData(E4M3, torch.ones(2), torch.ones(3))},
            "^actual_scale has shape.*or 2 as the others",
        ),
        (
            {"y_flex": qgemm.OutFlexData(E4M3, None, torch.ones(1).half())},
            "^actual_scale has dtype",
        ),
        (
            {"y_flex": qgemm.OutFlexData(E4M3, None, None, torch.ones(1))},
            "^checksum_scale has dtype",
        ),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    flex = {"x_flex": qgemm.InFlexData(E4M3), "y_flex": qgemm.OutFlexData(E4M3)}
    arguments = {"x": (2, 3, 40), "dim": 1, **flex} | changes
    for name, value in arguments.items():
        if isinstance(value, tuple):
            arguments[name] = torch.zeros(value, dtype=torch.uint8)
    with pytest.raises(ValueError, match=message):
        qgemm.reduce(**arguments)
