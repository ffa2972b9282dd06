"""A bad argument gets a ValueError that names it, and nothing is written."""

import pytest
import torch

import qgemm
from tests.support.cases import BY_NAME, CORE, OPS, each
from tests.support.epilogue_cases import FEW_EPILOGUES
from tests.support.expert_cases import FEW_EXPERTS
from tests.support.operands import E4M3, FP32, INT8, is_poisoned

SHAPE = (5, 144, 272)


def assert_refused(case, arguments, changes, message):
    with pytest.raises(ValueError, match=message):
        case.call(**arguments | changes)
    assert all(is_poisoned(arguments[name]) for name in case.writes)


@each([*CORE, *FEW_EPILOGUES, *FEW_EXPERTS, "linear_int8_static_azp", "token_fp8_bounded"])
def test_each_argument_of_a_wrong_dtype_is_named(backend, case):
    arguments = case.build(SHAPE, backend.device)
    for name, tensor in arguments.items():
        wrong = torch.zeros_like(tensor, dtype=torch.bool)
        assert_refused(case, arguments, {name: wrong}, f"^{name} has dtype torch.bool")
    case.verify(arguments)


@each([case for case in CORE if case.name != "quantize_square"] + FEW_EPILOGUES + FEW_EXPERTS)
def test_each_argument_on_a_wrong_device_is_named(backend, case):
    arguments = case.build(SHAPE, backend.device)
    for other in {"meta", "cpu"} - {backend.device.type}:
        for name, tensor in arguments.items():
            assert_refused(case, arguments, {name: tensor.to(other)}, rf"\b{name} is\b")
    case.verify(arguments)


@pytest.mark.parametrize(
    ("case", "name", "shape"),
    [
        ("fp8", "a", (272,)),
        ("fp8", "a", (1, 5, 272)),
        ("fp8", "b", (256, 144)),
        ("fp8", "b", (1, 272, 144)),
        ("fp8", "out", (5, 160)),
        ("fp8", "out", (144, 5)),
        ("fp8", "out", (6, 144)),
        ("fp8", "a_scales", (1, 5)),
        ("fp8", "a_scales", (6, 1)),
        ("fp8", "a_scales", (0,)),
        ("fp8", "a_scales", (5, 3)),
        ("fp8", "b_scales", (2, 72)),
        ("fp8", "bias", (144, 1)),
        ("fp8", "bias", (1,)),
        ("block", "a_scales", (3, 5)),
        ("block", "b_scales", (2, 3)),
        ("int8_azp_token", "azp", (144,)),
        ("int8_azp_token", "azp_adj", (5,)),
        ("linear_fp8", "x", ()),
        ("linear_fp8", "x", (5, 256)),
        ("linear_fp8", "weight", (272,)),
        ("linear_fp8", "weight_scales", (3, 2)),
        ("linear_fp8", "bias", (272,)),
        ("linear_int8_static_azp", "input_scale", (5,)),
        ("linear_int8_static_azp", "input_zero_point", (5,)),
        ("static_fp8", "input", (272,)),
        ("static_fp8", "result", (4, 272)),
        ("static_fp8", "scale", (5,)),
        ("static_fp8", "scale", (2, 1)),
        ("static_int8_azp", "scale", (5, 1)),
        ("static_int8_azp", "azp", (5,)),
        ("tensor_fp8", "scale", (0,)),
        ("token_fp8", "result", (5, 288)),
        ("token_fp8", "scale", (4, 1)),
        ("token_fp8", "scale", (5, 2)),
        ("token_fp8_bounded", "scale_ub", (2,)),
        ("token_int8_azp", "azp", (1,)),
        ("group_fp8", "output_q", (272, 5)),
        ("group_fp8", "output_s", (3, 5)),
    ],
    ids=str,
)
def test_an_argument_of_a_wrong_shape_is_named(backend, case, name, shape):
    arguments = BY_NAME[case].build(SHAPE, backend.device)
    changes = {name: arguments[name].new_empty(shape)}
    assert_refused(BY_NAME[case], arguments, changes, f"^{name} has shape")


@pytest.mark.parametrize(
    ("case", "dtypes", "message"),
    [
        ("fp8", {"b": INT8}, "b has dtype torch.int8.*same kind"),
        ("int8", {"b": E4M3}, "b has dtype torch.float8_e4m3fn.*same kind"),
        ("block", {"a": INT8, "b": INT8}, "a has dtype torch.int8.*block scales"),
        ("int8_azp_token", {"a": E4M3, "b": E4M3}, "a has dtype .* when azp_adj is given"),
        ("linear_block", {"weight": INT8}, "weight has dtype torch.int8.*block scales"),
        ("linear_int8_azp", {"weight": E4M3}, "weight has dtype .* when asymmetric is set"),
    ],
)
def test_dtypes_that_do_not_go_together_are_refused(backend, case, dtypes, message):
    arguments = BY_NAME[case].build(SHAPE, backend.device)
    changes = {name: arguments[name].view(dtype) for name, dtype in dtypes.items()}
    assert_refused(BY_NAME[case], arguments, changes, message)


@pytest.mark.parametrize(
    ("function", "case", "changes", "message"),
    [
        (qgemm.scaled_mm, "fp8", {"activation": "tanh"}, "activation is 'tanh'.*'silu'"),
        (qgemm.scaled_mm, "fp8", {"out": None, "out_dtype": INT8}, "out_dtype is torch.int8"),
        (qgemm.scaled_mm, "int8_azp_token", {"azp_adj": None}, "azp is given without azp_adj"),
        (qgemm.linear, "linear_fp8", {"activation": "tanh"}, "activation is 'tanh'"),
        (qgemm.linear, "linear_int8_static", {"asymmetric": True}, "give input_zero_point"),
        (qgemm.linear, "linear_int8_static_azp", {"input_scale": None}, "without input_scale"),
        (OPS.static_scaled_fp8_quant, "static_fp8", {"group_shape": (1,)}, "group_shape is"),
        (OPS.static_scaled_fp8_quant, "static_fp8_token", {"group_shape": (2, -1)}, "must divide"),
        (OPS.static_scaled_fp8_quant, "static_fp8_token", {"group_shape": (-1, 1)}, "scale has"),
    ],
)
def test_a_bad_option_is_named(device, function, case, changes, message):
    with pytest.raises(ValueError, match=message):
        function(**BY_NAME[case].build(SHAPE, device) | changes)


@pytest.mark.parametrize(
    ("name", "value"), [("group_size", 0), ("eps", -1.0), ("fp8_min", -500.0), ("fp8_max", 0.0)]
)
def test_a_bad_group_parameter_is_named(backend, name, value):
    good = {
        "group_size": 128,
        "eps": 0.0,
        "fp8_min": -448.0,
        "fp8_max": 448.0,
        "scale_ue8m0": False,
    }
    arguments = BY_NAME["group_fp8"].build((5, 0, 256), backend.device)
    with pytest.raises(ValueError, match=f"^{name} is {value}"):
        OPS.per_token_group_fp8_quant(**arguments, **good | {name: value})


def test_a_size_of_2_to_the_31_is_refused(device):
    one = torch.ones(1, 1, device=device)
    with pytest.raises(ValueError, match=r"^a has shape.*at most 2\^31 - 2\^16 rows"):
        qgemm.scaled_mm(one.to(E4M3).expand(2**31, 1), one.to(E4M3), one, one, FP32)


def test_an_error_says_what_came_and_what_would_do():
    arguments = BY_NAME["fp8"].build((4, 640, 512), "cpu") | {"b_scales": torch.ones(3, 5)}
    with pytest.raises(ValueError) as error:
        qgemm.scaled_mm(**arguments)
    assert str(error.value) == (
        "b_scales has shape (3, 5). For b of shape (512, 640) it must have one element, shape "
        "(1, 640) for per-channel scales, or shape (4, 5) for FP8 block scales."
    )
