"""The MX formats and HiFloat8 in `quantize` and `QuantizedTensor`, and `quantize_dual`."""

import io
import random
import sys

import pytest
import torch

import qgemm
from tests.formats.test_quantize import assert_same_tensor, values
from tests.support import format_oracles, oracles
from tests.support.format_cases import KINDS, PLAIN
from tests.support.format_oracles import DTYPES, HIFLOAT8, MX, assert_quantized, every_value
from tests.support.operands import BF16, FP16, FP32, Draw, raw

NEW = [*MX, "hifloat8"]
each_mx = pytest.mark.parametrize("format", MX)
each_new = pytest.mark.parametrize("format", NEW)
each_rounding = pytest.mark.parametrize("rounding", ["up", "floor"])


@pytest.fixture(params=["own", "bits"])
def encoder(request, monkeypatch, backend):
    """Triton makes FP8 by a cast where the device has a good one, and elsewhere from the bits."""
    if request.param == "bits" and backend.name != "reference":
        from qgemm._backends.triton.runtime import traits

        lacking = traits.of(backend.device)._replace(fp8_casts=False)
        monkeypatch.setattr(traits, "of", lambda device: lacking)


@each_mx
@each_rounding
def test_every_bfloat16_value_gets_the_oracles_code(backend, encoder, format, rounding):
    """Once among its neighbours, and once among values 2^16 times apart at most."""
    ordered = every_value(BF16)
    x = torch.cat((ordered, ordered.view(-1, 32, 64).mT.flatten())).view(-1, 256)
    q = qgemm.quantize(x.to(backend.device), format, rounding=rounding)
    assert_quantized(q, x, rounding)


@each_mx
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_value_in_range_rounds_to_nearest_even(backend, encoder, format, dtype):
    largest = {"mxfp8_e4m3": 448, "mxfp8_e5m2": 57344, "mxfp4": 6}[format]
    x = every_value(dtype)
    x = x[x.abs() <= largest]
    x = torch.cat((x, x[: -len(x) % (31 * 8)])).view(-1, 31)
    x = torch.cat((x, torch.full_like(x[:, :1], largest)), 1).view(-1, 256)
    q = qgemm.quantize(x.to(backend.device), format)
    assert (q.scales == 127).all()
    assert_quantized(q, x)


@pytest.mark.parametrize(
    ("format", "largest"), [("mxfp8_e4m3", 448), ("mxfp8_e5m2", 57344), ("mxfp4", 6)]
)
def test_the_scale_goes_up_one_ulp_past_the_largest_value(backend, format, largest):
    exact = largest * torch.tensor([[2.0**-127], [1], [2.0**100]], dtype=torch.float64).float()
    above = exact.nextafter(2 * exact)
    x = torch.cat((exact, -above, 0 * exact[:1])).to(backend.device)
    up, floor = (qgemm.quantize(x, format, rounding=rule) for rule in ("up", "floor"))
    assert up.scales.flatten().tolist() == [0, 127, 227, 1, 128, 228, 0]
    assert floor.scales.flatten().tolist() == [0, 127, 227, 0, 127, 227, 0]
    assert torch.equal(floor.dequantize()[:6].cpu(), torch.cat((exact, -exact)))


@each_mx
def test_blocks_of_zeros_stay_zeros_where_the_cpu_flushes_denormals(format):
    x = torch.tensor([[0.0], [3.0]]).expand(2, 32)
    torch.set_flush_denormal(True)
    try:
        q = qgemm.quantize(x, format)
    finally:
        torch.set_flush_denormal(False)
    assert_quantized(q, x)


@each_mx
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_spoils_only_its_own_blocks(backend, encoder, format, bad):
    x = values(40, 71, device=backend.device)
    x[35, 66] = bad
    rows, columns = qgemm.quantize_dual(x, format)
    for q, block in ((rows, (35, slice(64, 71))), (columns, (slice(32, 40), 66))):
        assert_quantized(q, x)
        spoiled = torch.zeros_like(x, dtype=torch.bool)
        spoiled[block] = True
        assert torch.equal(q.dequantize().isnan(), spoiled)


@pytest.mark.parametrize("value", [0, -3, 1e-40, torch.finfo(FP32).max, torch.inf, torch.nan])
def test_hifloat8_takes_a_tensor_of_any_size(backend, value):
    x = torch.tensor([[value, value / 3, 0]], device=backend.device)
    assert_quantized(qgemm.quantize(x, "hifloat8"), x)


def test_hifloat8_puts_amax_at_15_and_rounds_ties_away_from_zero(backend):
    sizes = torch.from_numpy(HIFLOAT8[(HIFLOAT8 >= 0) & (HIFLOAT8 <= 15)]).float().sort().values
    ties = (sizes[:-1] + sizes[1:]) / 2
    x = torch.cat((sizes, ties, -ties, ties.nextafter(0 * ties)))
    q = qgemm.quantize(8 * x.to(backend.device), "hifloat8", axis=None)
    assert q.scales.tolist() == [8]
    assert torch.equal(
        q.dequantize().cpu() / 8, torch.cat((sizes, sizes[1:], -sizes[1:], sizes[:-1]))
    )


@each_new
@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64])
def test_every_code_is_decoded_under_every_scale(device, format, dtype):
    every_byte = torch.arange(256, device=device).to(torch.uint8)
    shape = (256, 512 if format == "mxfp4" else 256)
    scales = every_byte[:, None].expand(256, shape[1] // 32).view(torch.float8_e8m0fnu)
    if format == "hifloat8":
        scales = torch.full((), 0.25, device=device)
    codes = every_byte.expand(256, 256).view(DTYPES[format])
    q = qgemm.QuantizedTensor(codes, scales, format, -1, shape)
    oracles.assert_same(q.dequantize(dtype), format_oracles.values(q).to(dtype))


@each_new
def test_any_axis_of_any_length_is_taken(backend, format):
    choose = random.Random(format)
    for seed in range(6):
        shape = choose.sample([1, 2, 3, 33, 70], choose.randint(1, 3))
        order = choose.sample(range(len(shape)), len(shape))
        x = Draw(seed).normal(*shape, dtype=choose.choice([BF16, FP16, FP32])).permute(order)
        axis = choose.randrange(-x.dim(), x.dim())
        if x.dim() == 3 and len(x) > 3:  # the interpreter takes each matrix in turn
            x = x[:3]
        q = qgemm.quantize(x.to(backend.device), format, axis=axis)
        assert_quantized(q, x)
        assert q.data.movedim(axis, -1).is_contiguous()
        oracles.assert_same(q.dequantize(), format_oracles.values(q).float())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in (*PLAIN, "fp8_tensor")])
@pytest.mark.parametrize("shape", [(2, 129, 33), (64, 160), (1, 1), (0, 5), (2, 5, 0)], ids=str)
def test_the_dual_is_two_calls_of_quantize(backend, kind, shape):
    format, _, block = KINDS[kind]
    x = Draw().normal(*shape, dtype=BF16).to(backend.device)
    options = {"block": block, "rounding": "floor"}
    for q, axis in zip(qgemm.quantize_dual(x, format, **options), (-1, -2), strict=True):
        assert_same_tensor(q, qgemm.quantize(x, format, axis=axis, **options))
        assert q.data.movedim(axis, -1).is_contiguous()


@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2", "int8", "fp8_block", "fp8_square"])
def test_the_dual_divides_exactly_under_scales_of_any_size(backend, kind):
    """Values with few bits make many ties. Rows run from denormal to huge, and some are special."""
    (format, _, block), draw = KINDS[kind], Draw()
    x = (draw.integers(-56, 56, 272, 128) * 2.0 ** torch.linspace(-150, 121, 272)[:, None]).float()
    x[::2] = (
        draw.integers(-56, 56, 136, 128) * 2.0 ** torch.arange(-149.0, 122, 2)[:, None]
    ).float()
    x[:, 1], x[140] = -0.0, 0.0
    x[260, 5], x[261, 6], x[262, 7] = torch.inf, torch.nan, torch.finfo(FP32).max
    for q in qgemm.quantize_dual(x.to(backend.device), format, block=block):
        codes, scales = oracles.tile_codes(x.movedim(q.axis, -1), DTYPES[format], q.block)
        oracles.assert_same(q.data.movedim(q.axis, -1), codes)
        oracles.assert_same(q.scales.movedim(q.axis, -1), scales)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_large_input_gets_the_blocks_that_a_small_one_does(monkeypatch, backend, block, axis):
    x = values(2, 144, 160, device=backend.device)
    expected = [qgemm.quantize(matrix, "fp8_block", axis=axis, block=block) for matrix in x]
    monkeypatch.setattr(sys.modules["qgemm._ops.quantize"], "_LARGE", x.numel())
    q = qgemm.quantize(x, "fp8_block", axis=axis, block=block)
    for index, each in enumerate(expected):
        oracles.assert_same(q.data[index], each.data)
        oracles.assert_same(q.scales[index], each.scales)


@pytest.mark.triton
@pytest.mark.parametrize("kind", [*MX, "fp8_block", "fp8_square"])
def test_the_dual_of_blocks_is_one_launch(monkeypatch, device, kind):
    from qgemm._backends.triton.runtime import traits

    roomy = traits.of(device)._replace(largest_tile=128 * 128)
    monkeypatch.setattr(traits, "of", lambda device: roomy)
    (format, _, block), x = KINDS[kind], values(3, 5, 7, device=device)
    with qgemm.backend("triton"):
        (call,) = qgemm.explain(qgemm.quantize_dual, x, format, block=block).calls
    assert len(call.kernels) == 1


@each_new
def test_it_survives_transposing_saving_and_moving(device, format):
    x = values(33, 71, device=device)
    q = qgemm.quantize(x, format, axis=1)
    assert_same_tensor(q.t(), qgemm.quantize(x.t(), format, axis=0))
    oracles.assert_same(q.t().dequantize(), q.dequantize().t())
    file = io.BytesIO()
    torch.save(q.t(), file)
    assert_same_tensor(torch.load(io.BytesIO(file.getvalue()), weights_only=True).t(), q)
    assert q.to("meta").dequantize().shape == x.shape


@pytest.mark.parametrize("format", ["mxfp4", "hifloat8"])
def test_it_passes_into_and_out_of_a_compiled_function(device, format):
    def requantize(q):
        return qgemm.quantize(q.t().dequantize(), format, axis=1)

    torch.compiler.reset()
    q = qgemm.quantize(values(33, 71, device=device), format)
    compiled = torch.compile(requantize, fullgraph=True, backend="aot_eager")
    assert_same_tensor(compiled(q), requantize(q))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: qgemm.quantize(x, "mxfp4", axis=None), "axis is None. Format 'mxfp4' needs"),
        (lambda x: qgemm.quantize(x, "mxfp4", block=(1, 32)), "block is .* must be None"),
        (lambda x: qgemm.quantize(x.double(), "hifloat8"), "x has dtype torch.float64"),
        (lambda x: qgemm.quantize_dual(x.int(), "mxfp4"), "x has dtype torch.int32"),
        (lambda x: qgemm.quantize_dual(x[0], "mxfp4"), r"x has shape \(64,\).*rank 2 or more"),
        (lambda x: qgemm.quantize_dual(x, "mxfp6"), "format is 'mxfp6'"),
        (lambda x: qgemm.quantize_dual(x, "mxfp4", rounding="down"), "rounding is 'down'"),
    ],
)
def test_a_bad_option_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(values(4, 64))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda q: {"shape": (4, 32)}, r"data has shape \(4, 32\).*shape \(4, 16\)"),
        (lambda q: {"scales": q.scales.t()}, r"scales has shape \(2, 4\).*shape \(4, 2\)"),
        (lambda q: {"scales": q.scales.float()}, "scales has dtype torch.float32"),
        (lambda q: {"data": raw(q.data).short()}, "data has dtype torch.int16"),
    ],
)
def test_parts_that_do_not_fit_are_named(changes, message):
    q = qgemm.quantize(values(4, 64), "mxfp4")
    with pytest.raises(ValueError, match=message):
        qgemm.QuantizedTensor(**vars(q) | changes(q))
