"""Each float input of each op has the right gradient, or fails the pass that needs one."""

import copy
import functools
import itertools
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import qgemm
from qgemm import training
from qgemm._core import sizes
from qgemm._core.epilogue import DENSE_ACTIVATIONS, GATED_ACTIVATIONS
from qgemm._core.formats import FORMATS, SCHEMES
from tests.support import format_oracles
from tests.support.cases import BY_NAME, LINEARS, Linear, each
from tests.support.every_op import BY_OP, SMALL, NewAddmm, NewGrouped, NewMatmul
from tests.support.expert_cases import MOE_BF16, MOE_BLOCK, MOE_FP8, Layer
from tests.support.format_cases import KINDS
from tests.support.mixed_cases import EXPERT_SCHEMES, MOE_MXFP4, layer_of
from tests.support.operands import BF16, FP16, FP32, INT8, Draw, map_results
from tests.training import gradient_oracles
from tests.training.gradient_oracles import assert_near

GELU = BY_NAME["linear_fp8_gelu"]
MXFP4_WEIGHTS = NewMatmul("mxfp4_weights", out=BF16)
GROUPED = NewGrouped("grouped_bf16", BF16, BF16, scales=None)
ONE_OF_EACH = [GELU, MXFP4_WEIGHTS, GROUPED, MOE_FP8, NewAddmm("addmm")]
EVERY_KIND = [
    *(*BY_OP.values(), *LINEARS, GROUPED, MOE_BF16, MOE_MXFP4),
    *(Linear(f"linear_{name}", INT8, x=FP32, activation=name) for name in DENSE_ACTIVATIONS),
    *(NewMatmul(f"bf16_by_{kind}", "bf16", kind) for kind in KINDS),
    *(NewMatmul(f"{kind}_by_fp16", kind, "fp16", FP16) for kind in ("fp8_square", "mxfp4")),
    *(layer_of(name, x=FP16, bias=False) for name in EXPERT_SCHEMES),
    *(Layer(f"moe_{name}", INT8, "tensor", activation=name) for name in GATED_ACTIVATIONS),
]


def floats(case, arguments):
    others = {"ruler", "weight_values", *case.writes}  # the first two are for the case alone
    return [name for name, t in arguments.items() if t.is_floating_point() and name not in others]


def values(results):
    tensors = (each if torch.is_tensor(each) else each.dequantize() for each in results)
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def eagerly(function, *inputs):
    return function(*inputs)


def compiled(function, *inputs):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs)


def check_gradients(case, arguments, names, run=eagerly):
    def function(*inputs):
        return case.call(**arguments | dict(zip(names, inputs, strict=True)))[0]

    leaves = [arguments[name].detach().requires_grad_() for name in names]
    result = run(function, *leaves)
    grad = Draw(1).normal(*result.shape).to(result)
    result.backward(grad)
    expected = gradient_oracles.gradients(case, arguments, grad)
    dtypes = [t.dtype for t in (result, *arguments.values()) if t.dtype in (BF16, FP16, FP32)]
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    for name, leaf in zip(names, leaves, strict=True):
        assert_near(leaf.grad, expected[name], coarsest)


def check_all_gradients(case, arguments, run=eagerly):
    names = sorted(gradient_oracles.formula(case)[1] & arguments.keys())
    check_gradients(case, arguments, names, run)


@each(dict.fromkeys(EVERY_KIND))
def test_each_float_input_has_the_right_gradient_or_an_error(device, case):
    for name in floats(case, case.build(SMALL, device)):
        arguments = case.build(SMALL, device)
        if name in gradient_oracles.formula(case)[1]:
            check_gradients(case, arguments, [name])
            continue
        leaf = arguments[name].detach().requires_grad_()
        if case is BY_OP["_addmm_out"]:
            with pytest.raises(ValueError, match=f"{name} requires grad"):
                case.call(**arguments | {name: leaf})
            continue
        results = case.call(**arguments | {name: leaf})
        case.check(arguments, map_results(torch.Tensor.detach, results))
        for result in values(results):
            with pytest.raises(NotImplementedError, match="has no gradient for"):
                (result.float().sum() + leaf.float().sum()).backward(retain_graph=True)


def in_a_dual_level(function, primals, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents)))


each_forward_mode = pytest.mark.parametrize("jvp", [in_a_dual_level, torch.func.jvp])


@each_forward_mode
@each(case for op, case in BY_OP.items() if op != "addmm")
def test_forward_mode_is_refused(device, case, jvp):
    def function(name, given):
        return values(case.call(**{n: t.clone() for n, t in arguments.items()} | {name: given}))[0]

    arguments = case.build((5, 16, 48), device)
    for name in floats(case, arguments):
        with pytest.raises(NotImplementedError, match="has a tangent"):
            jvp(functools.partial(function, name), (arguments[name],), (arguments[name].clone(),))


@each_forward_mode
@pytest.mark.parametrize("moving", [(0,), (1,), (2,), (0, 1, 2)])
def test_addmm_has_torchs_forward_derivative(device, jvp, moving):
    def derivative(addmm, dtype):
        def function(*given):
            inputs = dict(enumerate(t.to(dtype) for t in primals))
            return addmm(
                *(inputs | dict(zip(moving, given, strict=True))).values(), beta=3, alpha=2
            )

        chosen = (tuple(group[i].to(dtype) for i in moving) for group in (primals, tangents))
        return jvp(function, *chosen)[1]

    draw, shapes = Draw(), ((6,), (5, 7), (7, 6))
    primals, tangents = ([draw.integers(-4, 4, *s).to(device) for s in shapes] for _ in range(2))
    expected = derivative(torch.addmm, torch.float64)
    assert torch.equal(derivative(qgemm.addmm, FP32).double(), expected)


def test_addmm_has_torchs_second_derivatives_in_every_mode(device):
    x = Draw().integers(-4, 4, 3, 3).float().to(device)
    for outer, inner in itertools.product((torch.func.jacfwd, torch.func.jacrev), repeat=2):
        hessians = (outer(inner(lambda x, f=f: f(x, x, x)))(x) for f in (qgemm.addmm, torch.addmm))
        assert torch.equal(*hessians)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_hides_no_input_from_either_mode(device):
    def squares(addmm):
        return torch.vmap(lambda x: addmm(x, x, x))

    x = Draw().integers(-4, 4, 2, 3, 3).float().to(device)
    for jacobian in (torch.func.jacfwd, torch.func.jacrev):
        assert torch.equal(*(jacobian(squares(f))(x) for f in (qgemm.addmm, torch.addmm)))


@each([*ONE_OF_EACH, MOE_MXFP4])
def test_every_backend_gives_them(backend, case):
    check_all_gradients(case, case.build((5, 16, 48), backend.device))


def with_a_mode(function, *inputs):
    with FlopCounterMode(display=False):
        return function(*inputs)


def changed_in_place(function, *inputs):
    return function(*inputs).mul_(1)


WAYS = {
    "compiled": compiled,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "dispatch_mode": with_a_mode,
    "changed_in_place": changed_in_place,
}


@pytest.mark.parametrize("way", WAYS)
@each(ONE_OF_EACH)
def test_they_hold_however_the_op_is_run(device, case, way):
    check_all_gradients(case, case.build(SMALL, device), WAYS[way])


@each([GELU, MXFP4_WEIGHTS, MOE_FP8])
def test_one_compiled_backward_pass_serves_every_m(device, case):
    torch.compiler.reset()
    call = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 9):
        arguments = case.build((m, 16, 48), device)
        tokens = arguments[case.tokens].requires_grad_()
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            (result,) = call(**arguments)
        result.backward(result.detach())
        expected = gradient_oracles.gradients(case, arguments, result.detach())
        assert_near(tokens.grad, expected[case.tokens], result.dtype)


@each(ONE_OF_EACH[:-1])  # addmm follows it, as torch's does
def test_autocast_changes_none(device, case):
    with torch.autocast(device.type, FP16):
        check_all_gradients(case, case.build(SMALL, device))


@each(ONE_OF_EACH)
def test_torch_func_gives_them(device, case):
    def function(tokens):
        return case.call(**arguments | {case.tokens: tokens})[0]

    arguments = case.build(SMALL, device)
    result, backward = torch.func.vjp(function, arguments[case.tokens])
    expected = gradient_oracles.gradients(case, arguments, result)[case.tokens]
    assert_near(backward(result)[0], expected, result.dtype)


@pytest.mark.gpu
@each(ONE_OF_EACH)
def test_backward_does_not_wait_for_the_device(device, case):
    arguments = case.build(SMALL, device)
    check_all_gradients(case, arguments)  # Triton tunes on a first call
    result = case.call(**arguments | {case.tokens: arguments[case.tokens].requires_grad_()})[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("shape", [(0, 16, 48), (5, 0, 48), (5, 16, 0), (1, 3, 5)])
@each([BY_NAME["linear_int8"], MXFP4_WEIGHTS, MOE_BF16])
def test_empty_and_odd_shapes_have_them(device, case, shape):
    check_all_gradients(case, case.build(shape, device))


def test_a_choice_of_no_local_expert_has_none(device):
    arguments = MOE_FP8.build(SMALL, device)
    arguments["topk_ids"][:3, 0] = torch.tensor([-1, 3, 9], device=device)
    check_all_gradients(MOE_FP8, arguments)
    check_all_gradients(MOE_FP8, arguments | {"expert_map": torch.tensor([2, -1, 0, 1]).to(device)})


@each([BY_NAME["linear_block"], MXFP4_WEIGHTS, MOE_BLOCK, MOE_MXFP4])
def test_weights_are_kept_as_codes_and_decoded_in_strips(device, case, monkeypatch):
    def saving(function, *inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return function(*inputs)

    monkeypatch.setattr(sizes, "STRIP_ELEMENTS", 1)
    arguments, saved = case.build((3, 272, 400), device), []
    check_all_gradients(case, arguments, saving)
    given = {tensor.data_ptr() for tensor in arguments.values()}
    assert saved and all(tensor.data_ptr() in given for tensor in saved)


@pytest.fixture
def in_strips(monkeypatch):
    """Weights are prepacked on any device, and decoded 128 rows at a time."""
    monkeypatch.setattr("qgemm._ops.prepacked.ON_EVERY_DEVICE", True)
    monkeypatch.setattr(sizes, "STRIP_ELEMENTS", 1)


HOLDERS = {
    "plain": lambda weight: weight,
    "16bit": functools.partial(qgemm.prepack, activations="16bit"),
    "fp8": functools.partial(qgemm.prepack, activations="fp8"),
}
each_weight = pytest.mark.parametrize(
    ("format", "block"),
    [(name, None) for name in FORMATS]
    + [("uint4", (1, 32)), ("int8", (1, 64)), ("fp8_block", (128, 128))],
    ids=str,
)


@pytest.mark.parametrize("holder", HOLDERS)
@each_weight
def test_linear_has_them_through_a_weight_of_any_format(device, in_strips, format, block, holder):
    draw = Draw()
    weight = qgemm.quantize(draw.normal(300, 200).to(device), format, block=block)
    x, dy = (draw.normal(5, size, dtype=BF16).to(device) for size in (200, 300))
    bias = draw.normal(300).to(device).requires_grad_()
    y = qgemm.linear(x.requires_grad_(), HOLDERS[holder](weight), bias=bias, activation="relu")
    y.backward(dy)
    dz = (dy * (y > 0)).double().cpu()
    assert_near(x.grad, dz @ format_oracles.values(weight), BF16)
    assert_near(bias.grad, dz.sum(0), FP32)


@pytest.mark.parametrize("holder", ["16bit", "fp8"])
@each_weight
def test_fused_moe_has_them_through_prepacked_weights(device, in_strips, format, block, holder):
    draw, shapes = Draw(), {"w13": (2, 144, 200), "w2": (2, 200, 72)}
    weights = {
        name: qgemm.quantize(draw.normal(*shape).to(device) / 12, format, block=block)
        for name, shape in shapes.items()
    }
    # These tokens are exact in E4M3, so that only the router's weights meet a rounding to it.
    x, grad = draw.integers(-2, 2, 9, 200).to(BF16), draw.normal(9, 200, dtype=BF16)
    arguments = {"x": x, "topk_weights": draw.scales(9, 2), "topk_ids": draw.integers(0, 1, 9, 2)}
    values = {name: format_oracles.values(weight) for name, weight in weights.items()}
    expected = gradient_oracles.gradients(replace(MOE_BF16, bias=False), arguments | values, grad)
    x, topk_weights, ids = (tensor.to(device) for tensor in arguments.values())
    packed = map(HOLDERS[holder], weights.values())
    leaves = x.requires_grad_(), topk_weights.requires_grad_()
    qgemm.fused_moe(x, *packed, None, None, topk_weights, ids).backward(grad.to(device))
    assert_near(leaves[0].grad, expected["x"], BF16)
    error = (leaves[1].grad.cpu() - expected["topk_weights"]).norm()
    assert error < (2**-4 if holder == "fp8" else 2**-7) * expected["topk_weights"].norm()


def test_a_prepacked_weight_fails_a_backward_pass_to_its_source(device, in_strips):
    source = nn.Parameter(Draw().normal(32, 128).to(device))
    y = qgemm.linear(source.detach(), qgemm.prepack(qgemm.quantize(source, "int4")))
    with pytest.raises(NotImplementedError, match="quantize has no gradient for x"):
        torch.autograd.grad(y.sum() + source.sum(), source)


def test_weights_may_be_inference_tensors(device):
    with torch.inference_mode():
        arguments = GELU.build(SMALL, device)
    check_gradients(GELU, arguments | {"x": arguments["x"].clone()}, ["x"])


def test_an_input_without_a_gradient_fails_only_a_pass_that_needs_one(device):
    arguments = GELU.build(SMALL, device)
    x, scales = (arguments[name].requires_grad_() for name in ("x", "weight_scales"))
    (y,) = GELU.call(**arguments)
    (dx,) = torch.autograd.grad(y, x, y, retain_graph=True)
    assert_near(dx, gradient_oracles.gradients(GELU, arguments, y.detach())["x"], FP32)
    with pytest.raises(NotImplementedError, match="linear has no gradient for weight_scales"):
        torch.autograd.grad(y.sum() + scales.sum(), scales)


@each([GELU, MOE_FP8, GROUPED])
def test_a_second_derivative_is_right_or_refused(device, case):
    arguments = case.build(SMALL, device)
    x = arguments[case.tokens].requires_grad_()
    other = arguments["b"].requires_grad_() if case is GROUPED else x
    (dx,) = torch.autograd.grad(case.call(**arguments)[0].sum(), x, create_graph=True)
    loss = dx.sum() + other.sum()
    if case is GROUPED:  # each token of a group adds 1 to each element of its matrix
        counts = arguments["offsets"].diff(prepend=arguments["offsets"].new_zeros(1))
        assert torch.autograd.grad(loss, other)[0].eq(1 + counts[:, None, None]).all()
    else:
        with pytest.raises(NotImplementedError, match="has no gradient for"):
            torch.autograd.grad(loss, other)


@pytest.mark.parametrize("run", [eagerly, compiled])
def test_a_layers_bias_fails_no_forward_pass_into_chunks_of_a_buffer(device, run):
    def function(bias):
        buffer = arguments["out"].repeat(2, 1)
        for out in buffer.chunk(2):
            case.call(**arguments | {"out": out, "bias": bias})
        return buffer

    case = replace(BY_NAME["fp8"], bias=BF16)
    arguments = case.build(SMALL, device)
    bias = nn.Parameter(arguments["bias"])
    result = run(function, bias)
    case.check(arguments, result.detach().chunk(2)[1:])
    with pytest.raises(NotImplementedError, match="cutlass_scaled_mm has no gradient for"):
        (result + bias).sum().backward()


@pytest.mark.parametrize("run", [eagerly, compiled])
def test_a_buffer_that_is_filled_and_not_returned_refuses_too(device, run):
    def function(bias, out):
        case.call(**arguments | {"out": out, "bias": bias})

    case = replace(BY_NAME["fp8"], bias=BF16)
    arguments = case.build(SMALL, device)
    bias, out = nn.Parameter(arguments["bias"]), arguments["out"]
    run(function, bias, out)
    case.check(arguments, [out.detach()])
    with pytest.raises(NotImplementedError, match="cutlass_scaled_mm has no gradient for"):
        (out + bias).sum().backward()


USES = {
    "dequantize": lambda q: q.t().to(q.data.device).dequantize().t(),
    "matmul": lambda q: qgemm.matmul(q, q.t(), FP32),
    "matmul_out": lambda q: qgemm.matmul(q, q.t(), out=torch.empty(32, 32, device=q.data.device)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_tensor_fails_a_backward_pass_to_its_source(device, format, kind, use):
    x = kind(Draw().normal(32, 32).to(device))
    result = USES[use](qgemm.quantize(x, format))
    assert torch.equal(result, USES[use](qgemm.quantize(x.detach(), format)))
    with pytest.raises(NotImplementedError, match="has no gradient for"):
        (result + x).sum().backward()


def test_it_does_so_when_compiled(device):
    x = Draw().normal(32, 32).to(device).requires_grad_()
    result = compiled(lambda x: qgemm.quantize(x, "mxfp4").dequantize() + x, x)
    with pytest.raises(NotImplementedError, match="quantize has no gradient for x"):
        result.sum().backward()


def test_the_codes_and_scales_of_a_parameter_can_be_copied_and_do_not_hold_it(device):
    weight = nn.Linear(32, 32, device=device).weight
    q, source = qgemm.quantize(weight, "fp8"), weakref.ref(weight)
    assert not copy.deepcopy(q).dequantize().requires_grad
    parts = q.data, q.scales
    del q, weight
    assert source() is None
    assert torch.equal(copy.deepcopy(parts)[1], parts[1])


def rebuilt(q):
    parts = q.zero_points, q.global_scale
    return qgemm.QuantizedTensor(q.data, q.scales, q.format, q.axis, q.shape, q.block, *parts)


BARE_USES = {
    "linear": lambda q: qgemm.linear(torch.ones_like(q.data, dtype=FP32), q.data, q.scales),
    "scaled_mm": lambda q: qgemm.scaled_mm(q.data, q.data.t(), q.scales, q.scales.t()),
    "by hand": lambda q: q.data.float() * q.scales,
    "rebuilt": lambda q: qgemm.matmul(rebuilt(q), rebuilt(q).t()),
}


@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize(
    ("format", "use"),
    [
        *itertools.product(["fp8", "int8"], ["linear", "scaled_mm", "by hand"]),
        *((name, "rebuilt") for name in FORMATS if name != "mxfp4"),  # which has no float part
    ],
)
def test_bare_codes_and_scales_fail_a_backward_pass_too(device, format, use, dual, kind):
    def result(x):
        q = qgemm.quantize_dual(x, format)[0] if dual else qgemm.quantize(x, format)
        return BARE_USES[use](q)

    x = kind(Draw().normal(32, 32).to(device))
    assert torch.equal(result(x), result(x.detach()))
    with pytest.raises(NotImplementedError, match="has no gradient for"):
        (result(x) + x).sum().backward()


@pytest.mark.parametrize("run", [eagerly, compiled])
def test_a_parameters_bare_parts_do_so_when_compiled(device, run):
    x = nn.Parameter(Draw().normal(32, 32).to(device))
    result = run(lambda x: BARE_USES["scaled_mm"](qgemm.quantize(x, "int8")) + x, x)
    with pytest.raises(NotImplementedError, match="has no gradient for"):
        result.sum().backward()


@pytest.mark.parametrize(
    "function",
    [
        qgemm.sparse.prune,
        lambda x: qgemm.sparse.compress(x)[0],
        lambda x: qgemm.sparse.decompress(x[:, :16], qgemm.sparse.compress(x)[1]),
    ],
    ids=["prune", "compress", "decompress"],
)
@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
def test_the_sparse_helpers_refuse_both_modes(device, function, kind):
    x = kind(torch.eye(32, dtype=FP16, device=device))
    result = function(x)
    with pytest.raises(NotImplementedError, match="has no gradient for"):
        (result.sum() + x.sum()).backward()
    with pytest.raises(NotImplementedError, match="has a tangent"):
        in_a_dual_level(function, [x.detach()], [x.detach()])


def test_a_reduce_with_a_callback_refuses_a_gradient_for_its_argument():
    specs = qgemm.FnSpecs("shift", lambda tile, shift: tile + shift, ("shift",))
    shift = torch.ones(1, requires_grad=True)
    y, _ = qgemm.reduce(
        torch.ones(2, 3, 4), 1, postprocess_fn1=qgemm.PostprocessFn(specs, (shift,))
    )
    assert y.eq(4).all()
    with pytest.raises(NotImplementedError, match=r"reduce has no gradient for postprocess_fn1"):
        (y + shift).sum().backward()


@pytest.mark.parametrize("recipe", [None, training.Recipe("mxfp4")])
def test_trainings_grouped_gemms_refuse_a_gradient(device, recipe):
    x = Draw().normal(32, 32).to(device).requires_grad_()
    tokens, weights = (training.GroupedTensor(each, [32], recipe) for each in (x, x[None].detach()))
    out = torch.zeros(1, 32, 32, device=device)
    training.general_grouped_gemm_add_(out, tokens, tokens, [32])
    for result in (out, training.general_grouped_gemm(weights, tokens, [32])):
        with pytest.raises(NotImplementedError, match="general_grouped_gemm has no gradient"):
            (result + x).sum().backward()


def test_trainings_dense_gemms_give_a_gradient_or_refuse_one(device):
    x, w = (Draw(seed).integers(-2, 2, 16, 16).to(device, BF16) for seed in range(2))
    (training.general_gemm(x.requires_grad_(), w, "LN", "RT", BF16) + x).sum().backward()
    assert torch.equal(x.grad, 1 + w.sum(0).expand(16, 16))
    main_grad = torch.zeros(16, 16, device=device)
    training.matmul_add(main_grad, x, w)
    with pytest.raises(NotImplementedError, match="has no gradient for"):
        (main_grad + x).sum().backward()


def test_a_training_layer_refuses_a_second_derivative(device):
    x, weight = (Draw(seed).normal(32, 32).to(device).requires_grad_() for seed in range(2))
    y = training.MXFP8MatMul.apply(x, weight)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="backward pass has no gradient"):
        torch.autograd.grad(dx.sum() + weight.sum(), weight)


@pytest.mark.parametrize("run", [eagerly, compiled])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_passes_gradients_through_its_weights_values(device, scheme, run):
    torch.manual_seed(0)
    source = nn.Linear(150, 140, bias=False, device=device)
    layer = qgemm.nn.Linear.from_float(source, scheme)
    weight = copy.deepcopy(layer).cpu()(torch.eye(150)).t().double()  # ones quantize exactly
    x, dy = (Draw().normal(2, 3, size).to(device) for size in (150, 140))
    run(layer, x.requires_grad_()).backward(dy)
    assert_near(x.grad, dy.double().cpu() @ weight, BF16)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_pass_gradients_near_those_of_their_float_weights(device, scheme):
    draw, layer = Draw(), qgemm.nn.Experts(2, 144, 64, format=scheme, device=device)
    weights = {"w13": draw.normal(2, 128, 144) / 12, "w2": draw.normal(2, 144, 64) / 8}
    for (name, floats), stack in zip(weights.items(), layer.children(), strict=True):
        stack.weight.copy_(floats.to(device))
        weights[name] = stack.weight.cpu().clone()
    routing = {"topk_weights": draw.scales(9, 2), "topk_ids": draw.integers(0, 1, 9, 2)}
    arguments, grad = {"x": draw.normal(9, 144), **routing}, draw.normal(9, 144)
    expected = gradient_oracles.gradients(replace(MOE_BF16, bias=False), arguments | weights, grad)
    x, topk_weights, ids = (tensor.to(device) for tensor in arguments.values())
    layer(x.requires_grad_(), ids, topk_weights.requires_grad_()).backward(grad.to(device))
    for name, leaf in (("x", x), ("topk_weights", topk_weights)):
        # The oracle quantizes no activation here. Two roundings to E4M3 are each within 2^-4.
        assert (leaf.grad.cpu() - expected[name]).norm() < 2**-3 * expected[name].norm()
