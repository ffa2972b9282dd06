"""`qgemm.quantize` and `QuantizedTensor`."""

import copy
import io

import pytest
import torch

import qgemm
from tests.support import oracles
from tests.support.operands import BF16, E4M3, FP32, Draw

# The format, its block, and half the widest gap between its codes, in scales.
FORMATS = [
    ("fp8", None, 16),
    ("fp8_e5m2", None, 4096),
    ("int8", None, 0.5),
    ("fp8_block", None, 16),
    ("fp8_block", (128, 128), 16),
]
each_format = pytest.mark.parametrize(("format", "block"), [row[:2] for row in FORMATS])


def values(*shape, device="cpu"):
    return (
        Draw().activations(torch.Size(shape[:-1]).numel(), shape[-1], FP32).view(shape).to(device)
    )


def assert_same_tensor(result, expected):
    oracles.assert_same(result.data, expected.data)
    oracles.assert_same(result.scales, expected.scales)
    for name in ("format", "axis", "shape", "block"):
        assert getattr(result, name) == getattr(expected, name)


@pytest.mark.parametrize(("format", "block", "half_gap"), FORMATS)
@pytest.mark.parametrize("axis", [-1, 1])
def test_values_come_back_within_half_a_step(device, format, block, half_gap, axis):
    x = values(2, 144, 272, device=device)
    q = qgemm.quantize(x, format, axis=axis, block=block)
    ones = qgemm.QuantizedTensor(torch.ones_like(q.data), q.scales, format, axis, x.shape, block)
    assert ((q.dequantize() - x).abs() <= half_gap * ones.dequantize() + 2**-22 * x.abs()).all()
    oracles.assert_same(q.dequantize(BF16), q.dequantize().to(BF16))


@pytest.mark.parametrize(
    ("format", "axis", "block", "scales"),
    [
        ("fp8", -1, None, (3, 130, 1)),
        ("int8", 0, None, (1, 130, 300)),
        ("fp8_e5m2", None, None, (1, 1, 1)),
        ("fp8_block", 2, None, (3, 130, 3)),
        ("fp8_block", -2, (1, 128), (3, 2, 300)),
        ("fp8_block", -1, (128, 128), (3, 2, 3)),
        ("fp8_block", 1, [128, 128], (3, 2, 3)),
    ],
)
def test_scales_have_the_datas_rank_with_the_axis_shrunk(format, axis, block, scales):
    q = qgemm.quantize(values(3, 130, 300), format, axis=axis, block=block)
    assert (q.format, q.axis, q.shape, q.data.shape) == (format, axis, (3, 130, 300), q.shape)
    assert (q.scales.shape, q.scales.dtype) == (scales, FP32)


@pytest.mark.parametrize("rows", [130, 256])
def test_square_blocks_do_not_straddle_the_matrices_of_a_stack(backend, rows):
    x = values(2, rows, 144, device=backend.device).to(BF16)
    q = qgemm.quantize(x, "fp8_block", block=(128, 128))
    for matrix, data, scales in zip(x, q.data, q.scales, strict=True):
        expected = oracles.tile_codes(matrix, E4M3, (128, 128))
        oracles.assert_same(data, expected[0])
        oracles.assert_same(scales, expected[1])


@each_format
def test_transposing_commutes_with_quantizing(device, format, block):
    x = values(144, 272, device=device)
    q = qgemm.quantize(x, format, axis=1, block=block)
    assert_same_tensor(q.t(), qgemm.quantize(x.t().contiguous(), format, axis=0, block=block))
    assert_same_tensor(q.t().t(), q)
    oracles.assert_same(q.t().dequantize(), q.dequantize().t())


def test_codes_are_contiguous_along_the_axis():
    assert qgemm.quantize(values(16, 32), "fp8", axis=0).data.stride() == (1, 16)


@pytest.mark.parametrize("shape", [(), (5,)])
def test_scalars_and_vectors_are_taken(shape):
    x = torch.full(shape, -254.0)
    assert torch.equal(qgemm.quantize(x, "int8", axis=-1 if shape else None).t().dequantize(), x)


def test_small_gradients_are_not_flushed(device):
    x = torch.full((2, 128), 448 * 2.0**-120, device=device)
    assert torch.equal(qgemm.quantize(x, "fp8").dequantize(), x)


@each_format
def test_it_survives_saving_copying_and_moving(device, format, block):
    q = qgemm.quantize(values(16, 144).requires_grad_(), format, block=block)
    file = io.BytesIO()
    torch.save(q, file)
    assert b"qgemm._" not in file.getvalue()
    assert_same_tensor(torch.load(io.BytesIO(file.getvalue()), weights_only=True), q)
    assert_same_tensor(copy.deepcopy(q), q)
    assert_same_tensor(q.to(device), q)
    assert q.to("meta").data.is_meta and q.to("meta").scales.is_meta


def test_it_passes_into_and_out_of_a_compiled_function(device):
    def requantize(q):
        return qgemm.quantize(q.t().dequantize(), "int8", axis=0)

    q = qgemm.quantize(values(144, 272, device=device), "fp8_block", block=(128, 128))
    compiled = torch.compile(requantize, fullgraph=True, backend="aot_eager")
    assert_same_tensor(compiled(q), requantize(q))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp6"}, "format is 'fp6'.*'fp8', 'fp8_e5m2', .*'mxfp4' or 'hifloat8'"),
        ({"format": "fp8", "axis": 3}, "axis is 3.*from -3 to 2"),
        ({"format": "fp8", "axis": True}, "axis is True.*an int"),
        ({"format": "fp8", "block": (1, 128)}, "block is .* must be None"),
        ({"format": "fp8", "rounding": "down"}, "rounding is 'down'"),
        ({"format": "fp8_block", "axis": None}, "axis is None"),
        ({"format": "fp8_block", "block": 128}, r"block is 128.*\(1, 128\) or \(128, 128\)"),
        ({"format": "fp8_block", "block": (128, 128), "axis": 0}, "one of the last two"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        qgemm.quantize(values(2, 4, 8), **options)


@pytest.mark.parametrize("quantize", [qgemm.quantize, qgemm.quantize_dual])
def test_values_that_are_not_a_tensor_are_named(quantize):
    with pytest.raises(ValueError, match=r"x has type ndarray\. It must be a tensor"):
        quantize(values(4, 8).numpy(), "fp8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda q: {"scales": q.scales[:, 0]}, r"scales has shape \(8,\).*shape \(8, 1\)"),
        (lambda q: {"axis": 0}, r"scales has shape \(8, 1\).*shape \(1, 8\)"),
        (lambda q: {"format": "fp8_block", "block": (128, 128)}, r"scales has shape \(8, 1\)"),
        (lambda q: {"data": q.data.view(torch.uint8)}, "data has dtype torch.uint8"),
        (lambda q: {"scales": q.scales.to("meta")}, "scales is on device meta"),
        (lambda q: {"scales": None}, "scales is None"),
        (lambda q: {"shape": (4, 16)}, r"data has shape \(8, 8\).*shape \(4, 16\)"),
        (lambda q: {"shape": (64,)}, r"shape is \(64,\). It must have rank 2"),
    ],
)
def test_parts_that_do_not_fit_give_no_values(changes, message):
    q = qgemm.quantize(values(8, 8), "fp8")  # square, so that wrong scales would broadcast
    with pytest.raises(ValueError, match=message):
        qgemm.QuantizedTensor(**vars(q) | changes(q)).dequantize()


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, "cpu"], ids=str)
def test_values_come_only_in_a_dtype_that_holds_them(dtype):
    with pytest.raises(ValueError, match=r"dtype is .*torch\.float32 or torch\.float64"):
        qgemm.quantize(values(4, 8), "fp8").dequantize(dtype)
