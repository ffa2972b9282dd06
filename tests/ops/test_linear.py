"""`qgemm.linear`: a quantizer and a GEMM in one call."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qgemm
from qgemm import _ops
from qgemm._core.formats import SCHEMES
from qgemm._ops.linear import _linear
from tests.support import oracles
from tests.support.cases import BY_NAME, CORE_LINEARS, LINEARS, OPS, each, shapes
from tests.support.operands import BF16

SMALL = (6, 144, 272)


@each(LINEARS)
@shapes(SMALL, (150, 272, 400))
def test_linear_is_the_gemm_of_the_quantized_input(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(CORE_LINEARS)
def test_random_inputs_stay_within_the_rounding_bound(backend, case):
    case.verify(case.build(SMALL, backend.device, exact=False))


@each(CORE_LINEARS)
def test_x_may_have_any_number_of_leading_axes(backend, case):
    arguments = case.build(SMALL, backend.device)
    x = arguments["x"]
    (stacked,) = case.call(**arguments | {"x": x.view(2, 3, -1)})
    assert stacked.shape == (2, 3, 144)
    case.check(arguments, [stacked.flatten(0, 1)])
    (single,) = case.call(**arguments | {"x": x[0]})
    case.check(arguments | {"x": x[:1]}, [single[None]])


def test_a_checkpoints_narrow_scales_and_zero_point_are_taken(backend):
    case = BY_NAME["linear_int8_static_azp"]
    arguments = case.build(SMALL, backend.device)
    arguments["weight_scales"] = arguments["weight_scales"].flatten().to(BF16)
    arguments["input_scale"] = arguments["input_scale"].squeeze().to(BF16)
    arguments["input_zero_point"] = arguments["input_zero_point"].to(torch.int8)
    case.check(arguments, [qgemm.linear(**arguments)])


def test_a_nearly_constant_row_does_not_overflow_its_correction(backend):
    case = BY_NAME["linear_int8_azp"]
    arguments = case.build((2, 16, 4096), backend.device)
    arguments["x"].fill_(255)[:, 0] = 254
    arguments["weight"].fill_(127)
    (result,) = case.verify(arguments)
    x, weight = arguments["x"].double(), arguments["weight"] * arguments["weight_scales"].double()
    torch.testing.assert_close(result.double(), x @ weight.t(), rtol=2**-8, atol=0)


def test_given_column_sums_replace_the_computed_ones(backend):
    case = BY_NAME["linear_int8_azp"]
    arguments = case.build(SMALL, backend.device)
    options = (None, True, None, None)
    sums = arguments["weight"].sum(1, dtype=torch.int32)
    (expected,) = case.verify(arguments)
    oracles.assert_same(OPS._linear(*arguments.values(), *options, sums), expected)
    assert not torch.equal(OPS._linear(*arguments.values(), *options, sums + 1000), expected)


def test_a_scheme_with_power_of_two_scales_rounds_both_quantizers_up(backend):
    """An amax of 288 rounds up to a scale of 1, under which these values are exact."""
    scheme, k = SCHEMES["fp8_block"].power_of_two, 256
    draw = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-7, 8, (rows, k), generator=draw).float() for rows in (5, 130))
    x[:, ::128] = weight[:, 1::128] = 288
    codes, scales, *_ = _ops.quantize_weight(weight.to(backend.device), scheme)
    assert torch.equal(scales.cpu(), torch.ones(2, 2))
    parts = {"weight": codes, "weight_scale": scales}
    y = _ops.scheme_linear(x.to(backend.device), scheme, k, parts, None)
    assert torch.equal(y.cpu(), x @ weight.t())


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@each(["linear_fp8", "linear_int8", "linear_block", "linear_fp8_static"])
def test_canonical_inputs_cost_a_quantizer_a_gemm_and_no_other_kernel(monkeypatch, case):
    problems, arguments = [], case.build((6, 144, 200), "cpu")
    idle = SimpleNamespace(run=problems.append)
    monkeypatch.setattr(qgemm._backends, "select", lambda op, device: idle)
    x, weight, scales, bias, scale = map(
        arguments.get, ("x", "weight", "weight_scales", "bias", "input_scale")
    )
    with _Recorder() as recorder:
        _linear(x, weight, scales, bias, None, False, scale, None, None)
    assert [op for op in recorder.ops if not (op.is_view or "empty" in op.name())] == []
    _, gemm = problems
    assert gemm.a.data.stride() == (208, 1)


@pytest.mark.parametrize("format", ["fp8", "int8", "fp8_block"])
def test_a_quantized_layer_is_close_to_the_float_one(device, format):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(512, 256, device=device), torch.randn(32, 512, device=device)
    block = (128, 128) if format == "fp8_block" else None
    weight = qgemm.quantize(layer.weight, format, block=block)
    result = qgemm.linear(x, weight.data, weight.scales, layer.bias)
    # Each operand is within 2^-4 of its value, and the errors are independent.
    assert (result - layer(x)).norm() < 2**-4 * layer(x).norm()
