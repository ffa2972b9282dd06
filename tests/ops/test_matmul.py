"""`qgemm.matmul`: every pair of formats, its epilogue, and its errors."""

from unittest import mock

import pytest
import torch

import qgemm
from tests.support import format_oracles, oracles
from tests.support.cases import each, shapes
from tests.support.format_cases import (
    KINDS,
    MATMULS,
    MXFP4_WEIGHTS,
    Matmul,
    assemble,
    draw_operand,
    draw_parts,
)
from tests.support.format_oracles import DTYPES, MX
from tests.support.operands import BF16, FP16, FP32, INT8, Draw, is_poisoned, poisoned, raw


def assert_gemm(result, a, b, *addends):
    oracles.assert_rounded_once(result.cpu(), *format_oracles.gemm(a, b, *addends))


@pytest.mark.parametrize("a", KINDS)
def test_every_pair_multiplies_its_values(backend, a):
    # On a GPU each pair compiles a kernel, so there a side meets only one of each scaling.
    few = {a, "fp16", "fp8_block", "mxfp4"}
    for b in few if backend.device.type == "cuda" and backend.name != "reference" else KINDS:
        case = Matmul(f"{a}_{b}", a, b)
        case.verify(case.build((3, 20, 161), backend.device))


@each([*MATMULS, Matmul("squares", "fp8_square", "fp8_square", accumulate=True)])
@shapes((1, 1, 1), (5, 5, 5), (32, 32, 32), (17, 130, 100), (130, 16, 129), (3, 70, 1100))
def test_no_shape_is_refused(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(MATMULS)
@shapes((0, 16, 32), (3, 0, 32), (3, 16, 0))
def test_nothing_to_multiply_leaves_the_addends(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@pytest.mark.triton
@each([*MATMULS, Matmul("halves", "mxfp4", "fp16"), Matmul("int8", "int8", "int8", FP32, True)])
@pytest.mark.parametrize(("tiling", "parts"), [("_SOME_TOKENS", 3), ("_MANY_TOKENS", 1)])
def test_every_tile_matches_the_oracle(device, case, tiling, parts):
    from qgemm._backends.triton.gemm import tilings

    plan = getattr(tilings, tiling), parts
    with qgemm.backend("triton"), mock.patch.object(tilings, "fill", lambda *_: plan):
        case.verify(case.build((70, 130, 200), device))


@pytest.mark.triton
@each([MXFP4_WEIGHTS, *MATMULS[1::2], Matmul("blocks", "fp8_block", "mxfp4")])
def test_many_lines_are_decoded_once(device, case):
    from qgemm._backends.triton.gemm import dense, tilings

    wide = mock.patch.object(tilings, "suits_wide_tiles", lambda *_: case.accumulate)
    with qgemm.backend("triton"), mock.patch.object(dense, "_MANY_ROWS", 20), wide:
        (call,) = qgemm.explain(case.verify, case.build((21, 35, 601), device)).calls
    assert call.kernels[0].startswith("decode_rows")


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "int8", "hifloat8", *MX])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_code_is_multiplied_exactly(backend, format, dtype):
    k = 2 if format == "mxfp4" else 1
    codes = torch.arange(256).to(torch.uint8)[:, None].view(DTYPES[format])
    scales = torch.full((256, 1), 130, dtype=torch.uint8) if format in MX else torch.full((1,), 8.0)
    b = qgemm.QuantizedTensor(codes, scales, format, 1 if format in MX else None, (256, k)).t()
    a = torch.eye(k, dtype=dtype) * (1 + torch.finfo(dtype).eps)  # its last bit must count
    result = qgemm.matmul(a.to(backend.device), b.to(backend.device), FP32)
    oracles.assert_rounded_once(result.cpu(), a.double() @ format_oracles.values(b), 0)


def test_every_scale_byte_is_multiplied_exactly(backend):
    scales = torch.arange(256).to(torch.uint8)[:, None].view(torch.float8_e8m0fnu)
    b = qgemm.QuantizedTensor(torch.full_like(raw(scales), 3), scales, "mxfp4", 1, (256, 1)).t()
    a = torch.tensor([[2.0**-20], [2.0**20]], dtype=BF16)
    result = qgemm.matmul(a.to(backend.device), b.to(backend.device), FP32).cpu()
    expected = (a.double() @ format_oracles.values(b)).float()
    oracles.assert_same(result[0, 128:], expected[0, 128:])
    oracles.assert_same(result[1, :128], expected[1, :128])


@pytest.mark.parametrize("kind", ["fp8", "fp8_block"])
@pytest.mark.parametrize("factors", [(-1, 1), (0, 1), (1e-30, 1e30), (1e30, 1e-30)], ids=str)
def test_scales_may_have_any_value(backend, kind, factors):
    case = Matmul(kind, kind, kind, accumulate=True)
    arguments = case.build((5, 20, 160), backend.device)
    for name, factor in zip(("a_scales", "b_scales"), factors, strict=True):
        arguments[name] *= factor
    case.verify(arguments)


@pytest.mark.parametrize(("kind", "code"), [("int8", -128), ("fp8", 1.75), ("mxfp8_e4m3", 1.75)])
def test_long_sums_keep_their_bits(backend, kind, code):
    k = 65536 if backend.device.type == "cuda" or backend.name == "reference" else 2048
    codes, scales = draw_parts(kind, 2, k, Draw())
    ones = torch.full_like(scales, 127 if kind in MX else 1)
    a = assemble(kind, k, torch.full((2, k), code).to(codes.dtype), ones).to(backend.device)
    out = qgemm.matmul(a, a.t(), out=torch.zeros(2, 2, device=backend.device), accumulate=True)
    assert (out == k * code**2).all()


@pytest.mark.parametrize("kind", ["bf16", "mxfp4", "fp8_block", "fp8_square", "fp8", "hifloat8"])
@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (2, 0, 40)], ids=str)
def test_a_may_have_any_rank(backend, kind, shape):
    a = x = Draw().normal(*shape, dtype=BF16).to(backend.device)
    if kind != "bf16":
        format, _, block = KINDS[kind]
        a = qgemm.quantize(x, format, block=block if x.dim() > 1 else None)
    b = draw_operand("mxfp8_e4m3", 20, 40, Draw(1), backend.device).t()
    result = qgemm.matmul(a, b)
    assert result.dtype == BF16
    assert_gemm(result, a, b)


@pytest.mark.parametrize("format", [*MX, "hifloat8"])
def test_the_duals_give_a_layers_three_gemms(backend, format):
    tensors = (Draw(rows).normal(rows, k) for rows, k in ((35, 50), (21, 50), (35, 21)))
    x, w, dy = (qgemm.quantize_dual(tensor.to(backend.device), format) for tensor in tensors)
    for a, b in ((x[0], w[0].t()), (dy[0], w[1]), (dy[1].t(), x[1])):
        assert_gemm(qgemm.matmul(a, b, FP32), a, b)


def test_accumulating_rounds_once(backend):
    a = torch.tensor([[1, 2.0**-10]], dtype=BF16, device=backend.device)
    b = qgemm.quantize(torch.ones(2, 1, device=backend.device), "mxfp4", axis=0)
    out = torch.full((1, 1), 256, dtype=BF16, device=backend.device)
    # Rounded first, the GEMM would be 1, and 257 would go down to the even 256.
    assert qgemm.matmul(a, b, out=out, accumulate=True) is out
    assert out.item() == 258


@pytest.mark.parametrize(
    ("a", "b"), [("fp8_e5m2", "fp8_tensor"), ("int8", "int8"), ("fp8_block", "fp8_square")]
)
def test_w8a8_pairs_take_the_kernels_of_scaled_mm(backend, a, b):
    case = Matmul("w8a8", a, b)
    arguments = case.build((130, 144, 272), backend.device)
    (call,) = qgemm.explain(case.verify, arguments).calls
    left, right = case.operands(**arguments)
    parts = left.data, right.data, left.scales, right.scales, case.out, arguments["bias"]
    (expected,) = qgemm.explain(qgemm.scaled_mm, *parts, fast_accum=False).calls
    assert (call.backend, call.kernels) == (backend.name, expected.kernels)


@pytest.mark.parametrize("kind", ["fp8_square", "hifloat8"])
def test_a_scale_shared_along_both_axes_serves_either(device, kind):
    a, b = (
        draw_operand("bf16", 3, 130, Draw(), device),
        draw_operand(kind, 130, 140, Draw(1), device),
    )
    assert_gemm(qgemm.matmul(a, b), a, b)


def operand(kind, rows, k):
    return draw_operand(kind, rows, k, Draw())


def altered(q, **changes):
    return qgemm.QuantizedTensor(**vars(q) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": operand("mxfp4", 64, 4).t()}, "a is quantized along axis -2.*its axis -1"),
        ({"b": operand("mxfp8_e4m3", 64, 64)}, "b is quantized along axis -1.*its axis 0"),
        ({"b": operand("fp8", 64, 64)}, "b is quantized along axis -1"),
        ({"b": operand("fp8_block", 64, 64)}, "b is quantized along axis -1"),
        ({"b": operand("mxfp4", 64, 63).t()}, r"b has shape \(63, 64\).*shape \(64, N\)"),
        ({"b": torch.ones(64, dtype=BF16)}, r"b has shape \(64,\)"),
        ({"a": torch.ones((), dtype=BF16)}, "a has shape .*rank 1 or more"),
        ({"a": torch.ones(4, 64)}, "a has dtype torch.float32.*unless a is a QuantizedTensor"),
        ({"a": (operand("fp8", 4, 64),) * 2}, "a has type tuple"),
        ({"a": altered(operand("fp8", 4, 64), scales=torch.ones(3, 1))}, "a.scales has shape"),
        ({"a": altered(operand("fp8", 4, 64), format="int8")}, "a.data has dtype"),
        ({"a": operand("fp8", 4, 64).to("meta")}, "a is on device meta"),
        ({"bias": torch.ones(4)}, r"bias has shape \(4,\)"),
        ({"out": poisoned(64, 4, dtype=FP32)}, r"out has shape \(64, 4\)"),
        ({"out": poisoned(4, 64, dtype=INT8)}, "out has dtype torch.int8"),
        ({"out": poisoned(64, dtype=FP32).expand(4, 64)}, "out overlaps itself"),
        ({"out": None, "out_dtype": INT8}, "out_dtype is torch.int8"),
        ({"out": None, "accumulate": True}, "accumulate is True, but out is None"),
        ({"a": operand("int8", 1, 2**17), "b": operand("int8", 1, 2**17).t()}, "at most 131071"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, message):
    good = {"a": operand("bf16", 4, 64), "b": operand("mxfp4", 64, 64).t()}
    arguments = good | {"out": poisoned(4, 64, dtype=FP32)} | changes
    with pytest.raises(ValueError, match=message):
        qgemm.matmul(**arguments)
    assert arguments["out"] is None or is_poisoned(arguments["out"])
    assert_gemm(qgemm.matmul(**good), *good.values())


@pytest.mark.parametrize("name", ["a", "b", "b_scales", "bias"])
def test_out_may_not_overlap_an_input(name):
    arguments = MXFP4_WEIGHTS.build((4, 64, 64), "cpu")
    buffer = poisoned(2**14, dtype=torch.uint8)
    for key in ("out", name):
        given = arguments[key]
        arguments[key] = buffer.view(given.dtype)[: given.numel()].view(given.shape)
    with pytest.raises(ValueError, match=f"out overlaps {name.replace('_', '.')}"):
        MXFP4_WEIGHTS.call(**arguments)
    assert is_poisoned(buffer)
