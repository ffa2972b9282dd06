"""Weights as objects: 4-bit and grouped formats, prepacked or not, in `linear` and `fused_moe`."""

import copy
import io

import pytest
import torch
from torch.nn import functional

import qgemm
from qgemm import _ops
from qgemm._core import parts
from qgemm._core.formats import ALL_SCHEMES, FORMATS
from qgemm._ops import prepacked

N, K = 50, 300
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
WHOLE = "whole row"
# The arguments of `quantize`.
KINDS = {
    **{name: (name, -1, None) for name in FORMATS},
    **{
        f"{name}_{group}": (name, -1, (1, group))
        for name in ("int4", "uint4")
        for group in (32, 64, WHOLE)
    },
    "int8_64": ("int8", -1, (1, 64)),
    "fp8_32": ("fp8", -1, (1, 32)),
    "fp8_tensor": ("fp8", None, None),
    "fp8_square": ("fp8_block", -1, (128, 128)),
}
NEW = [kind for kind in KINDS if "int4" in kind or kind in ("nvfp4", "int8_64", "fp8_32")]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def quantized(kind, values):
    format, axis, block = KINDS[kind]
    block = (1, values.shape[-1]) if block == (1, WHOLE) else block
    return qgemm.quantize(values, format, axis=axis, block=block)


def by_the_contract(q):
    """The float64 values of one of `NEW`, quantized along its last axis, and each one's scale."""
    k, codes = q.shape[-1], q.data.cpu()
    if codes.dtype == torch.uint8:
        codes = torch.stack((codes % 16, codes // 16), -1).flatten(-2)[..., :k].long()
    group = torch.arange(k) // (q.block[1] if q.block else 16)
    scales = q.scales.cpu().double()[..., group]
    if q.format == "int4":
        codes = (codes + 8) % 16 - 8
    elif q.format == "uint4":
        codes = codes - q.zero_points.cpu().long()[..., group]
    elif q.format == "nvfp4":
        codes, factor = torch.cat((E2M1, -E2M1))[codes], q.global_scale.cpu().double()
        scales = scales * factor.view(*factor.shape, *[1] * (scales.dim() - factor.dim()))
    return codes.double() * scales, scales


@pytest.fixture
def packs_anywhere(monkeypatch):
    monkeypatch.setattr(prepacked, "ON_EVERY_DEVICE", True)


def assert_same_parts(got, expected):
    assert (got.format, got.axis, got.shape, got.block) == (
        *(expected.format, expected.axis, expected.shape, expected.block),
    )
    for name in ("data", "scales", "zero_points", "global_scale"):
        mine, theirs = getattr(got, name), getattr(expected, name)
        assert (mine is None) == (theirs is None), name
        if mine is not None:
            assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), name
            bits = (each.cpu().flatten().view(torch.uint8) for each in (mine, theirs))
            assert torch.equal(*bits), name


def assert_near(got, x, weight, rounding, bias=0):
    """Each term may be off by `rounding` of itself, and the result by bfloat16's."""
    x, weight = x.cpu().double(), weight.cpu().double()
    expected = x @ weight.t() + bias
    bound = rounding * (x.abs() @ weight.abs().t()) + expected.abs() * 2**-8 + 1e-6
    assert ((got.cpu().double() - expected).abs() <= bound).all()


@pytest.mark.parametrize("shape", [(N, K), (3, 7, 129), (4, 1)], ids=str)
@pytest.mark.parametrize("kind", NEW)
def test_values_come_back_within_half_a_step(backend, kind, shape):
    x = normal(*shape) * torch.logspace(-1, 1, shape[-2])[:, None]
    q = quantized(kind, x.to(backend.device))
    values, scales = by_the_contract(q)
    assert torch.equal(q.dequantize(torch.float64).cpu().float(), values.float())
    half_step = {"nvfp4": 1.0, "fp8": 16.0}.get(q.format, 0.5)
    assert ((values - x).abs() <= half_step * scales * (1 + 2**-10)).all()
    assert torch.equal(q.t().dequantize(), q.dequantize().mT)


@pytest.mark.parametrize("kind", NEW)
def test_a_value_that_is_not_finite_spoils_only_its_row(kind):
    x = normal(4, 64)
    x[1, 3], x[2, 5], x[3] = torch.nan, torch.inf, 0
    values = quantized(kind, x).dequantize()
    assert values.isfinite().all(1).tolist() == [True, False, False, True]
    assert not values[3].any()


@pytest.mark.parametrize("shape", [(1,), (3,), (3, N)], ids=str)
def test_a_global_scale_may_be_one_or_one_for_each_expert_or_row(shape):
    q = qgemm.quantize(normal(3, N, 40), "nvfp4")
    factors = 2.0 ** normal(*shape).round()
    q = qgemm.QuantizedTensor(q.data, q.scales, "nvfp4", -1, q.shape, global_scale=factors)
    assert torch.equal(q.dequantize(torch.float64), by_the_contract(q)[0])


@pytest.mark.parametrize("activations", ["plain", None, "16bit", "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_linear_takes_every_format(backend, packs_anywhere, kind, activations):
    q, bias = quantized(kind, normal(N, K).to(backend.device)), normal(N, seed=1)
    weight = q if activations == "plain" else qgemm.prepack(q, activations=activations)
    x = normal(2, 3, K, seed=2).bfloat16().to(backend.device)
    y = qgemm.linear(x, weight, bias=bias.to(backend.device))
    assert (y.shape, y.dtype) == ((2, 3, N), x.dtype)
    eight_bits = q.format in ("fp8", "fp8_e5m2", "fp8_block", "int8")
    quantizes = activations == "fp8" or (eight_bits and activations != "16bit")
    assert_near(y, x, q.dequantize(), 2**-4 if quantizes else 2**-8, bias)


@pytest.mark.parametrize(("activations", "expected"), [(None, 465), ("16bit", 465), ("fp8", 464)])
@pytest.mark.parametrize("packed", [False, True])
def test_activations_are_quantized_only_as_asked(
    monkeypatch, backend, packed, activations, expected
):
    """Beside 448, E4M3 rounds 17 to 16."""
    monkeypatch.setattr(prepacked, "ON_EVERY_DEVICE", packed)
    ones = torch.full((16, 64), 0x11, dtype=torch.uint8, device=backend.device)
    q = qgemm.QuantizedTensor(ones, ones.new_ones(16, 1).float(), "int4", -1, (16, 128))
    x = functional.pad(torch.tensor([[448.0, 17.0]]), (0, 126)).half().to(backend.device)
    y = qgemm.linear(x, qgemm.prepack(q, activations=activations))
    assert y.tolist() == [[expected] * 16]


@pytest.mark.parametrize("kind", NEW)
@pytest.mark.parametrize("side", "ab")
def test_matmul_takes_the_formats_on_either_side(backend, kind, side):
    q = quantized(kind, normal(N, K).to(backend.device))
    x = normal(5, K, seed=1).bfloat16().to(backend.device)
    y = qgemm.matmul(x, q.t()) if side == "b" else qgemm.matmul(q, x.t()).t()
    assert_near(y, x, by_the_contract(q)[0], 2**-8)


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_mm_takes_every_format(backend, kind):
    q, device = quantized(kind, normal(3, N, K).to(backend.device)), backend.device
    a = normal(12, K, seed=1).bfloat16().to(device).requires_grad_()
    y = qgemm.grouped_mm(a, q.t(), offsets=torch.tensor([5, 5, 11], device=device))
    grad = normal(12, N, seed=2).bfloat16().to(device)
    y.backward(grad)
    for rows, weight in ((slice(0, 5), q.dequantize()[0]), (slice(5, 11), q.dequantize()[2])):
        assert_near(y[rows].detach(), a[rows].detach(), weight, 2**-8)
        assert_near(a.grad[rows], grad[rows], weight.t(), 2**-8)
    assert not y[11].any()
    assert not a.grad[11].any()


@pytest.mark.parametrize(("amax", "exponent"), [(2**-5, -7), (21, -7), (22, -6), (2**-6, -17)])
def test_usual_layers_share_one_global_scale(amax, exponent):
    weight = normal(N, K).clamp(-1, 1) * amax
    *_, global_scale = _ops.quantize_weight(weight, ALL_SCHEMES["nvfp4"])
    assert global_scale.tolist() == [2.0**exponent] * N


@pytest.mark.parametrize("packed", [(), ("w13",), ("w13", "w2")], ids="+".join)
@pytest.mark.parametrize("kind", KINDS)
def test_fused_moe_takes_every_format(backend, packs_anywhere, kind, packed):
    count, hidden, inner, device = 3, 72, 128, backend.device
    plain = {
        "w13": quantized(kind, normal(count, 2 * inner, hidden).to(device) / 8),
        "w2": quantized(kind, normal(count, hidden, inner, seed=1).to(device) / 8),
    }
    weights = [qgemm.prepack(q) if name in packed else q for name, q in plain.items()]
    x, ids = normal(6, hidden, seed=2).bfloat16(), normal(6, count).topk(2).indices
    router = normal(6, 2, seed=3)
    y = qgemm.fused_moe(x.to(device), *weights, None, None, router.to(device), ids.to(device))
    w13, w2 = (q.dequantize(torch.float64).cpu()[ids] for q in plain.values())
    gate, up = torch.einsum("th,tjnh->tjn", x.double(), w13).chunk(2, -1)
    expected = torch.einsum("tji,tjhi,tj->th", functional.silu(gate) * up, w2, router.double())
    share = 0.1 if plain["w2"].format in ("fp8", "fp8_e5m2", "fp8_block", "int8") else 0.015
    assert ((y.cpu() - expected).norm(dim=1) <= share * expected.norm(dim=1)).all()


@pytest.mark.parametrize("activations", ["16bit", "fp8"])
@pytest.mark.parametrize("shape", [(N, K), (3, 20, 77), (0, 32), (5, 0)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_prepacked_weight_gives_its_bits_back(
    monkeypatch, packs_anywhere, kind, shape, activations
):
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 3000)
    if KINDS[kind][2] == (1, WHOLE) and not shape[-1]:
        shape = (5, 1)
    q = quantized(kind, normal(*shape))
    weight = qgemm.prepack(q, activations=activations)
    assert_same_parts(weight.unpack(), q)
    assert torch.equal(weight.dequantize(), q.dequantize())


def test_prepacking_replaces_the_codes_and_is_never_stored(packs_anywhere):
    q = qgemm.quantize(normal(N, K), "uint4")
    weight, file = qgemm.prepack(q, activations="16bit"), io.BytesIO()
    assert "weight" not in weight._weight[2]
    torch.save(weight, file)
    assert b"packed_data" not in file.getvalue()
    file.seek(0)
    for twin in (torch.load(file), copy.deepcopy(weight), weight.to("cpu")):
        assert twin.activations == "16bit"
        assert_same_parts(twin.unpack(), q)


@pytest.mark.parametrize("kind", ["uint4", "nvfp4", "fp8"])
@pytest.mark.parametrize("prepare", [qgemm.prepack, lambda q: q], ids=["prepacked", "plain"])
def test_weights_pass_through_a_compiled_graph(device, packs_anywhere, kind, prepare):
    def layers(x, dense, w13, w2, ids):
        hidden = qgemm.linear(x, dense)
        return qgemm.fused_moe(hidden, w13, w2, None, None, ids.float(), ids)

    shapes = (64, K), (2, 64, 64), (2, 64, 32)
    weights = [prepare(quantized(kind, normal(*shape).to(device))) for shape in shapes]
    torch._dynamo.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for m in (3, 5, 9):
        x, ids = normal(m, K).bfloat16().to(device), torch.ones(m, 1, device=device).int()
        assert torch.equal(compiled(x, *weights, ids), layers(x, *weights, ids))


@pytest.mark.parametrize("kind", NEW)
@pytest.mark.parametrize("prepare", [qgemm.prepack, lambda q: q], ids=["prepacked", "plain"])
def test_the_input_gets_its_gradient(packs_anywhere, kind, prepare):
    q, grad = quantized(kind, normal(N, K)), normal(4, N, seed=1).bfloat16()
    x = normal(4, K, seed=2).bfloat16().requires_grad_()
    qgemm.linear(x, prepare(q)).backward(grad)
    assert_near(x.grad, grad, by_the_contract(q)[0].t(), 2**-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [name for name, each in ALL_SCHEMES.items() if each.searches])
def test_a_search_of_the_clipping_loses_nothing(name, dtype):
    scheme, weight = ALL_SCHEMES[name], (normal(N, K) / 20).to(dtype)
    format = scheme.weight
    stored = parts.pack(format, *_ops.quantize_weight(weight, scheme))
    blank = parts.zeros(format, weight.shape, "cpu", dtype)
    assert {key: (each.shape, each.dtype) for key, each in stored.items()} == {
        key: (each.shape, each.dtype) for key, each in blank.items()
    }
    factor = weight.float().abs().max() / (448 * 6) if format.global_scale else 1
    codes, scales, zero_points = format.quantize(weight.float() / factor)
    plain = format.dequantize(codes, scales, K, zero_points=zero_points) * factor
    errors = [
        (each - weight).norm() for each in (parts.operand(format, K, stored).dequantize(), plain)
    ]
    # 16-bit scales cost 8-bit codes a little, and clipping gains them less.
    assert errors[0] <= errors[1] * (0.98 if format.element.bits == 4 else 1.02)


def test_scales_that_require_a_gradient_fail_backward_once_prepacked(packs_anywhere):
    q = qgemm.quantize(normal(N, K), "int4")
    q.scales.requires_grad_()
    y = qgemm.linear(normal(2, K).requires_grad_(), qgemm.prepack(q))
    with pytest.raises(NotImplementedError, match="prepack has no gradient for scales"):
        y.sum().backward()


def rebuilt(format, **changes):
    q = qgemm.quantize(normal(8, 256), format)
    return qgemm.QuantizedTensor(**q.__getstate__() | changes)


X, IDS = torch.ones(2, 256).bfloat16(), torch.zeros(2, 1).int()


def moe(w13, w2):
    return qgemm.fused_moe(X, w13, w2, None, None, IDS.float(), IDS)


def stack(format, *shape):
    return qgemm.quantize(normal(2, *shape), format)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rebuilt("uint4", zero_points=None), "^zero_points is None"),
        (lambda: rebuilt("uint4", zero_points=torch.zeros(8, 2)), "^zero_points has dtype"),
        (lambda: rebuilt("uint4", zero_points=torch.zeros(8).byte()), "^zero_points has shape"),
        (lambda: rebuilt("int4", zero_points=torch.zeros(8, 2).byte()), "^zero_points is given"),
        (lambda: rebuilt("int4", block=(1, 48)), r"^block is \(1, 48\).* or \(1, 256\)"),
        (lambda: rebuilt("int4", block=(1, 64)), "^scales has shape"),
        (lambda: rebuilt("nvfp4", global_scale=None), "^global_scale is None"),
        (lambda: rebuilt("nvfp4", global_scale=torch.ones(3)), "^global_scale has shape"),
        (lambda: rebuilt("nvfp4", scales=torch.ones(8, 16)), "^scales has dtype"),
        (lambda: rebuilt("fp8", global_scale=torch.ones(1)), "^global_scale is given"),
        (lambda: qgemm.prepack(X), "^weight has type Tensor"),
        (lambda: qgemm.prepack(rebuilt("int4"), activations="int8"), "^activations is 'int8'"),
        (lambda: qgemm.prepack(rebuilt("int4").t()), "^weight is quantized along axis"),
        (lambda: qgemm.linear(X, rebuilt("int4"), X), "^weight_scales is given"),
        (lambda: qgemm.linear(X, rebuilt("fp8").data), "^weight_scales is None"),
        (lambda: qgemm.linear(X[:, 1:], rebuilt("int4")), r"^x has shape.*\(\.\.\., 256\)"),
        (lambda: qgemm.linear(X, stack("int4", 8, 256)), "^weight has shape.*rank 2"),
        (lambda: qgemm.linear(X, rebuilt("int4"), asymmetric=True), "^asymmetric is set"),
        (lambda: qgemm.linear(X, rebuilt("int4"), input_scale=X[0, 0]), "^input_scale is given"),
        (lambda: moe(stack("int4", 64, 256), stack("int4", 256, 64)), "^w2 has shape"),
        (lambda: moe(stack("int4", 64, 256), stack("nvfp4", 256, 32)), "^w2 is 'nvfp4'"),
        (lambda: moe(stack("int4", 64, 128), stack("int4", 128, 32)), "^x has shape"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
