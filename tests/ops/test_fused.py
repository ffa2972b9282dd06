"""`rms_norm_quantize`, `gate_quantize`, `fused_mlp`, and `linear` on what the first two give."""

import pytest
import torch

import qgemm
from qgemm._core.epilogue import GATED_ACTIVATIONS
from qgemm._core.formats import FORMATS
from tests.ops.test_compile import opcheck
from tests.support import format_oracles, oracles
from tests.support.cases import BY_NAME, each, shapes
from tests.support.fused import fused_oracles
from tests.support.fused.fused_cases import (
    EPS,
    FUSED,
    GATE,
    MLP,
    NORM,
    THREE_TERMS,
    Gate,
    Mlp,
    Norm,
    QuantizedLinear,
)
from tests.support.operands import (
    BF16,
    E5M2,
    FP16,
    FP32,
    INT8,
    LAYOUTS,
    Draw,
    map_results,
    map_tensors,
    verify_in_layout,
)
from tests.training.gradient_oracles import assert_near

SMALL = (5, 144, 272)
TARGETS = ("fp8", "int8", "fp8_block", None)
OPTIONS = [
    *(Norm(f"norm_{name}_fp16", name, FP16, residual=FP16) for name in TARGETS),
    *(Gate(f"gate_{name}_fp16", name, FP16) for name in TARGETS),
    *(Gate(f"gate_{name}", "int8", activation=name) for name in GATED_ACTIVATIONS),
    *(Norm(f"addend_{name}", name, FP16, addend=True) for name in TARGETS),
    *(Norm(f"three_terms_{name}", name, residual=BF16, addend=True) for name in TARGETS[:3]),
    Norm("norm_static_fp8", static=True),
    Norm("norm_float32_stream", residual=FP32, weight=FP32),
    Gate("gate_static_int8", "int8", static=True),
    Gate("gate_float32", x=FP32),
    QuantizedLinear("quantized_int8", INT8, "tensor", x=FP16, bias=False),
    QuantizedLinear("quantized_static_gelu", E5M2, x=FP32, static=True, activation="gelu"),
    QuantizedLinear("quantized_static_block", weight_scales="block", static=True),
    Mlp("mlp_int8", INT8, x=FP16, activation="gelu"),
    Mlp("mlp_no_norm", scales="tensor", norm=False),
    Mlp("mlp_alone", x=FP32, norm=False, residual=False),
]
QUANTIZERS = [case for case in FUSED if isinstance(case, Norm | Gate)]


def tensors_of(results):
    found = []
    map_results(lambda tensor: found.append(tensor) or tensor, results)
    return found


@each(OPTIONS)
def test_each_option_matches_the_oracle(backend, case):
    case.verify(case.build(SMALL, backend.device))


@each(FUSED)
@shapes((1, 8, 8), (3, 21, 101), (0, 16, 16), (3, 0, 16), (3, 16, 0))
def test_any_size_does(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "dense", backend.device)


@each(QUANTIZERS)
@pytest.mark.parametrize("k", [4096, 14336, 16384, 16392])
def test_long_rows_do(backend, case, k):
    case.verify(case.build((2, 0, k), backend.device))


@pytest.mark.gpu
@each([GATE, Gate("gate_block", "fp8_block"), Gate("gate_gelu", "int8", activation="gelu")])
@pytest.mark.parametrize(
    ("m", "k"),
    [(1, 2**18), (1, 2**18 + 8), (2, 65544), (20, 9728), (70, 2056), (200, 9728), (500, 9736)],
)
def test_a_row_may_be_divided_in_any_way(device, case, m, k):
    case.verify(case.build((m, 0, k), device))


@each(FUSED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each([case for case in FUSED if not isinstance(case, QuantizedLinear)])
@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_tokens_may_have_any_rank(backend, case, leading):
    arguments = case.build((torch.Size(leading).numel(), 16, 144), backend.device)
    expected = [tensor.clone() for tensor in tensors_of(case.call(**arguments))]
    for name in {"x", "addend", "start", "residual"} & set(arguments):
        shaped = arguments[name].view(*leading, -1)
        arguments[name] = shaped.transpose(0, 1).contiguous().transpose(0, 1) if leading else shaped
    for result, flat in zip(tensors_of(case.call(**arguments)), expected, strict=True):
        assert result.shape[:-1] == leading or result.numel() == 1
        oracles.assert_same(result.reshape(flat.shape), flat)


@each(QUANTIZERS)
def test_a_token_has_the_same_bits_in_any_batch(backend, case):
    m = 1100 if backend.device.type == "cuda" else 9
    arguments = case.build((m, 0, 5384), backend.device)
    whole = [tensor.clone() for tensor in tensors_of(case.call(**arguments))]
    for count in (1, m // 8, m // 4):
        rows = {name: t[-count:] if t.dim() == 2 else t for name, t in arguments.items()}
        for part, tensor in zip(tensors_of(case.call(**rows)), whole, strict=True):
            oracles.assert_same(part, tensor[-count:])


@each([case for case in QUANTIZERS if case.format and not case.static] + [MLP])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, case, bad):
    arguments = case.build(SMALL, backend.device)
    clean = [tensor.clone() for tensor in tensors_of(case.call(**arguments))]
    arguments["x"][2, 200] = bad
    results = case.call(**arguments)
    for result, expected in zip(tensors_of(results), clean, strict=True):
        oracles.assert_same(result[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
    assert not getattr(results[0], "scales", results[0])[2].isfinite().all()


@each(QUANTIZERS)
@pytest.mark.parametrize("size", [0, 2.0**-70, 2.0**40])
def test_tokens_of_extreme_sizes(backend, case, size):
    arguments = case.build(SMALL, backend.device)
    for name in {"x", "addend", "start"} & set(arguments):
        arguments[name] *= size
    case.verify(arguments)


def test_a_residual_is_added_and_then_normalized(backend):
    arguments = NORM.build(SMALL, backend.device)
    fused, residual = NORM.call(**arguments)
    (alone,) = Norm("alone").call(residual, arguments["weight"])
    for pair in zip(tensors_of([fused]), tensors_of([alone]), strict=True):
        oracles.assert_same(*pair)


@each([NORM, MLP])
def test_a_saved_residual_fails_its_backward_pass(backend, case):
    arguments = case.build(SMALL, backend.device)
    residual, anchor = arguments.pop("start"), torch.ones((), requires_grad=True)
    loss = (anchor * residual).sum()
    case.call(**arguments | {"residual": residual})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each([NORM, MLP])
def test_a_residual_that_is_a_leaf_is_refused(device, case):
    arguments = case.build(SMALL, device)
    leaf = arguments.pop("start").requires_grad_()
    with pytest.raises((ValueError, RuntimeError), match="leaf"):
        case.call(**arguments | {"residual": leaf})
    assert leaf._version == 0


def resized(*shape):
    return lambda tensor: tensor.new_zeros(shape)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        *(
            (case, name, change, message)
            for case, names in (
                (NORM, ("x", "weight", "residual")),
                (THREE_TERMS, ("addend",)),
                (MLP, ("x", "w13", "w13_scales", "w2", "w2_scales", "norm_weight", "residual")),
            )
            for name in names
            for change, message in (
                (lambda t: t.to(torch.int16), f"^{name} has dtype"),
                (lambda t: t.to("meta"), rf"\b{name} is\b"),
                (resized(), f"^{name} has shape" if "scales" not in name else None),
                (resized(7, 2), rf"\b{name} (has|of) shape"),
            )
            if message
        ),
        (MLP, "w13", resized(287, 272), "^w13(_scales)? has shape"),
        (MLP, "w2", resized(272, 160), r"^w2 has shape.*\(N, 144\)"),
        (MLP, "w2_scales", lambda t: None, "^w2_scales is None"),
        (NORM, "residual", lambda t: t[:1].expand(5, -1), "^residual overlaps itself"),
        (GATE, "x", resized(5, 33), "^x has shape.*even"),
        (Gate("static", static=True), "scale", resized(2), "^scale has shape"),
        (Gate("static", "fp8_block", static=True), "scale", torch.clone, "with a static scale"),
    ],
)
def test_a_bad_tensor_is_named_and_the_residual_is_kept(backend, case, name, change, message):
    arguments = case.build(SMALL, backend.device)
    start = arguments.pop("start", None)
    if start is not None:
        arguments["residual"].copy_(start)
    with pytest.raises(ValueError, match=message):
        case.call(**arguments | {name: change(arguments[name])})
    assert start is None or torch.equal(arguments["residual"], start)


@pytest.mark.parametrize(("case", "name"), [(NORM, "x"), (MLP, "x"), (THREE_TERMS, "addend")])
def test_a_residual_that_is_another_term_is_refused(backend, case, name):
    arguments = case.build(SMALL, backend.device) | {"start": None}
    with pytest.raises(ValueError, match=f"residual overlaps {name}"):
        case.call(**arguments | {"residual": arguments[name]})


def test_a_bad_option_is_named(device):
    x, w = (
        torch.ones(2, 16, device=device),
        qgemm.quantize(torch.ones(16, 16, device=device), "fp8"),
    )
    w13 = qgemm.quantize(torch.ones(32, 16, device=device), "fp8")
    for call, message in (
        (lambda: qgemm.rms_norm_quantize(x, x[0], "mxfp4"), "format is 'mxfp4'.*'fp8_block'"),
        (lambda: qgemm.rms_norm_quantize(x, x[0], "fp8", eps=-1), "eps is -1"),
        (lambda: qgemm.gate_quantize(x, "fp8", activation="relu"), "activation is 'relu'"),
        (lambda: qgemm.fused_mlp(x, w13, w, activation=None), "activation is None"),
        (lambda: qgemm.fused_mlp(x, w13, w, w.scales), "w13_scales is given"),
        (lambda: qgemm.linear(x, w, out_dtype=INT8), "out_dtype is torch.int8"),
        (lambda: qgemm.linear(w, w, out_dtype=INT8), "out_dtype is torch.int8"),
        (lambda: qgemm.linear(w, w, input_scale=x[0, 0]), "x is already quantized"),
        (lambda: qgemm.linear(w.t(), w), "x is quantized along axis"),
        (lambda: qgemm.linear(qgemm.quantize(x[:, :8], "fp8"), w), r"x has shape \(2, 8\)"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@each([*FUSED, Mlp("mlp_no_norm", norm=False)])
def test_one_graph_serves_every_m_but_1(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (131, 200, 1):
        arguments = case.build((m, 144, 272), device)
        with torch.compiler.set_stance("fail_on_recompile" if m == 200 else "default"):
            case.check(arguments, compiled(**arguments))


@each([Norm("norm", "int8", residual=BF16), Gate("gate", "int8"), Mlp("mlp", INT8)])
def test_schemas_declare_what_is_written(device, case):
    arguments = case.build(SMALL, device)
    if "start" in arguments:
        arguments["residual"] = arguments.pop("start")
    opcheck(lambda **given: tensors_of(case.call(**given)), **arguments)


@each(QUANTIZERS)
@pytest.mark.parametrize("leading", [(1,), (2, 3)], ids=str)
def test_fake_results_have_the_real_strides(device, case, leading):
    arguments = case.build((torch.Size(leading).numel(), 0, 272), device)
    shaped = map_tensors(lambda t: t.view(*leading, -1) if t.dim() == 2 else t, arguments)
    real, fake = (
        tensors_of(case.call(**map_tensors(lambda t, to=to: t.to(to), shaped)))
        for to in (device, "meta")
    )
    assert [(t.shape, t.stride()) for t in real] == [(t.shape, t.stride()) for t in fake]


@pytest.mark.gpu
@each(FUSED)
def test_a_graph_replays_with_new_values(device, case):
    arguments, fresh = (case.build(SMALL, device, seed) for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.call(**arguments)
    for name, tensor in fresh.items():
        arguments[name].copy_(tensor)
    graph.replay()
    case.check(fresh, results)


@pytest.mark.gpu
@each([NORM, FUSED[1], MLP])
def test_inductor_gives_the_result(device, case):
    arguments = case.build(SMALL, device)
    case.check(arguments, torch.compile(case.call, fullgraph=True)(**arguments))


@each(["linear_fp8", "linear_int8_azp", "linear_block"])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_out_dtype_is_the_only_rounding(backend, case, dtype):
    arguments = case.build(SMALL, backend.device)
    result = qgemm.linear(**arguments, asymmetric=case.asymmetric, out_dtype=dtype)
    wide = arguments | {"x": arguments["x"].float()}
    oracles.assert_same(result, BY_NAME[case.name].call(**wide)[0].to(dtype))


def test_tokens_by_a_weight_of_one_block_are_multiplied_as_codes(backend):
    case = QuantizedLinear("one_block", weight_scales="block", x=FP32, bias=False)
    case.verify(case.build((64, 40, 82), backend.device))


@pytest.fixture
def prepacking(monkeypatch):
    monkeypatch.setattr("qgemm._ops.prepacked.ON_EVERY_DEVICE", True)


WEIGHTS = {
    "fp8": lambda w: qgemm.quantize(w, "fp8"),
    "fp8_square": lambda w: qgemm.quantize(w, "fp8_block", block=(128, 128)),
    "int8_groups": lambda w: qgemm.quantize(w, "int8", block=(1, 32)),
    "mxfp4": lambda w: qgemm.quantize(w, "mxfp4"),
    "w4a16": lambda w: qgemm.prepack(qgemm.quantize(w, "uint4")),
    "w4a8": lambda w: qgemm.prepack(qgemm.quantize(w, "int4"), activations="fp8"),
}


def values_of(weight):
    return format_oracles.values(weight.unpack() if hasattr(weight, "unpack") else weight)


def relative_error(result, expected):
    return ((result.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("kind", ["fp8", "fp8_square", "w4a16"])
@pytest.mark.parametrize(
    ("format", "block"),
    [*((name, None) for name in FORMATS), ("int4", (1, 272)), ("fp8_block", (128, 128))],
    ids=str,
)
def test_linear_takes_tokens_of_any_format(device, prepacking, format, block, kind):
    draw = Draw()
    x = qgemm.quantize(draw.normal(2, 3, 272).to(device), format, block=block)
    weight = WEIGHTS[kind](draw.normal(144, 272).to(device))
    result = qgemm.linear(x, weight)
    assert (result.dtype, result.shape) == (BF16, (2, 3, 144))
    assert relative_error(result, x.dequantize(torch.float64).cpu() @ values_of(weight).T) < 2**-7


def plain_mlp(x, start, norm_weight, w13, w2):
    total = x + start
    normal = total * (total.square().mean(-1, keepdim=True) + EPS).rsqrt() * norm_weight
    gate, up = (normal @ values_of(w13).T).chunk(2, -1)
    return (oracles.FORMULAS["silu"](gate) * up) @ values_of(w2).T, total.clone()


def mlp_inputs(device, first, second):
    draw = Draw()
    w13, w2 = draw.normal(288, 272) / 16, draw.normal(200, 144)
    inputs = [draw.normal(*shape, dtype=BF16).to(device) for shape in ((5, 272), (5, 272), (272,))]
    return inputs, (WEIGHTS[first](w13.to(device)), WEIGHTS[second](w2.to(device)))


def fused_mlp(x, start, norm_weight, w13, w2):
    residual = start.clone()
    out = qgemm.fused_mlp(x, w13, w2, norm_weight=norm_weight, eps=EPS, residual=residual)
    return out, residual


@pytest.mark.parametrize(
    ("first", "second"), [*((kind, kind) for kind in WEIGHTS), ("w4a16", "fp8")]
)
def test_the_mlp_takes_any_weights(backend, prepacking, first, second):
    inputs, weights = mlp_inputs(backend.device, first, second)
    result, residual = fused_mlp(*inputs, *weights)
    expected, _ = plain_mlp(*(each.cpu().double() for each in inputs), *weights)
    oracles.assert_same(residual, fused_oracles.residual_sum(*inputs[:2]))
    # E4M3 is off by 2.7% on average in each of the gate, up, their product and W4A8's weights.
    assert relative_error(result, expected) < (0.012 if second in ("mxfp4", "w4a16") else 0.08)


@pytest.mark.parametrize("kind", ["fp8", "w4a16"])
def test_the_mlp_compiles_with_weights_that_are_objects(device, prepacking, kind):
    torch.compiler.reset()
    inputs, weights = mlp_inputs(device, kind, kind)
    compiled = torch.compile(fused_mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for pair in zip(compiled(*inputs, *weights), fused_mlp(*inputs, *weights), strict=True):
        oracles.assert_same(*pair)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_mlp_has_gradients_beside_its_residual_path(device, prepacking, compiles):
    torch.compiler.reset()
    inputs, weights = mlp_inputs(device, "w4a16", "mxfp4")
    function = torch.compile(fused_mlp, fullgraph=True, backend="aot_eager", disable=not compiles)
    found = []
    for run, leaves in ((function, inputs), (plain_mlp, [t.cpu().double() for t in inputs])):
        out, residual = run(*(leaf.requires_grad_() for leaf in leaves), *weights)
        if not compiles:  # a compiled graph may save what it returns
            residual += 1  # as the next layer would
        found.append(torch.autograd.grad(out[:, ::3].sum() + residual.sum(), leaves))
    for result, expected in zip(*found, strict=True):
        assert_near(result, expected, BF16)
