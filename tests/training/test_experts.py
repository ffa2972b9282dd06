"""Converted experts, whose quantizers gather the tokens and compute the gate."""

import random

import pytest
import torch
from torch import nn

import qgemm
from qgemm import _ops, training
from qgemm.training import Recipe, autocast
from tests.support import oracles
from tests.support.gradient_cases import GATES, GateQuantizer, PickedQuantizer
from tests.support.operands import BF16, FP16, FP32, Draw
from tests.training.training_cases import some_recipes, values

COUNT, HIDDEN, INNER = 4, 144, 48


class FloatExperts(nn.Module):
    """As transformers has them. gpt-oss's are transposed and interleaved, and have biases."""

    def __init__(self, activation, dtype):
        super().__init__()
        self.num_experts, self.activation, draw = COUNT, activation, Draw(1)
        self.is_oss = activation == "swiglu_oai"
        for name, (n, k) in ("gate_up_proj", (2 * INNER, HIDDEN)), ("down_proj", (HIDDEN, INNER)):
            weight = values(draw, COUNT, *((k, n) if self.is_oss else (n, k)), dtype=dtype) / 4
            self.register_parameter(name, nn.Parameter(weight))
            bias = nn.Parameter(values(draw, COUNT, n, dtype=dtype)) if self.is_oss else None
            setattr(self, f"{name}_bias", bias)

    def forward(self, x, ids, weights):
        """Each GEMM follows the recipe in force, with its own quantizers."""
        choices = [(ids == expert).nonzero() for expert in range(COUNT)]
        counts, (tokens, places) = [len(each) for each in choices], torch.cat(choices).t()

        def project(rows, weight, bias):
            weight = weight.mT if self.is_oss else weight
            if x.dtype == torch.float64:
                y = torch.cat([a @ b.t() for a, b in zip(rows.split(counts), weight, strict=True)])
                return y if bias is None else y + bias[ids[tokens, places]]
            layer = training.GroupedLinear(COUNT, 1, 1, bias is not None, device="meta")
            state = {"weight": weight} | ({} if bias is None else {"bias": bias})
            return torch.func.functional_call(layer, state, (rows, counts))

        both = project(x[tokens], self.gate_up_proj, self.gate_up_proj_bias)
        halves = (both[:, ::2], both[:, 1::2]) if self.is_oss else both.chunk(2, 1)
        shares = weights[tokens, places, None]
        results = project(GATES[self.activation](*halves) * shares, self.down_proj, None)
        if self.is_oss:
            results = results + shares * self.down_proj_bias[ids[tokens, places]]
        return torch.zeros_like(x).index_add(0, tokens, results)


def pair(device, activation="silu", dtype=FP32):
    floats = FloatExperts(activation, dtype).to(device)
    return floats, training.convert(floats)


def routed(device, tokens=70, dtype=FP32, seed=0):
    """Expert 2 has no token, and some choices name no expert."""
    draw = Draw(seed)
    order = draw.normal(tokens, 5).argsort(1)[:, :2]
    ids, weights = torch.tensor([0, 1, 3, -1, COUNT])[order], draw.normal(tokens, 2).abs()
    x, dy = (values(draw, tokens, HIDDEN, dtype=dtype) for _ in range(2))
    return [each.to(device) for each in (x, ids, weights.float(), dy)]


def step(call, layer, recipe, x, ids, weights, dy):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    with autocast(recipe):
        y = call(x, ids, weights)
    leaves = x, weights, *(each for each in layer.parameters() if each.requires_grad)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def assert_near(results, expected, share):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.double() - wanted).norm() <= share * wanted.norm()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("activation", GATES)
def test_the_gate_and_its_gradient_are_quantized_as_they_are_computed(
    backend, activation, gradient
):
    case = GateQuantizer(
        "gate", "fp8_block", gradient, BF16, 3, activation, activation == "swiglu_oai"
    )
    arguments = case.build((150, 1, 80), backend.device)
    kept, dropped = case.verify(arguments), case.call(**arguments, keep=False)
    for index in (0, 1, 2, 3, 5)[: 4 + gradient]:
        oracles.assert_same(dropped[index], kept[index])


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "mxfp4", "hifloat8", "fp8_block"])
def test_drawn_gates_and_picks_under_each_recipe(backend, recipe):
    pick = random.Random(recipe)
    options = recipe, pick.random() < 0.5, pick.choice([BF16, FP16, FP32]), pick.randint(1, 4)
    gate = GateQuantizer("gate", *options, pick.choice(list(GATES)), pick.random() < 0.5)
    for case in (gate, PickedQuantizer("picked", *options)):
        case.verify(case.build((pick.randint(1, 140), 1, pick.randint(1, 140)), backend.device))


def test_a_bad_weight_spoils_only_its_own_row(backend):
    case = GateQuantizer("gate", groups=1)
    arguments = case.build((40, 1, 40), backend.device)
    before = case.call(**arguments)
    arguments["weights"][3] = torch.nan
    _, scales, *_ = case.call(**arguments)
    oracles.assert_same(scales, before[1].index_fill(0, scales.new_tensor([3]).long(), torch.nan))


@pytest.mark.parametrize("sizes", [(9, 3, 200), (1, 5000, 16), (5, 2, 1), (0, 2, 8), (3, 0, 8)])
def test_each_tokens_rows_are_summed_where_they_lie(backend, sizes):
    (tokens, count, width), draw = sizes, Draw()
    x = draw.integers(-7, 7, 20, width).to(backend.device, FP32)
    picks = draw.integers(0, 19, tokens, count, dtype=torch.int64).to(backend.device)
    for rows in (x, x.t().contiguous().t()):
        oracles.assert_same(_ops.sum_rows(rows, picks), x[picks].sum(1) + 0.0)


def test_only_the_picked_rows_count_towards_the_size_limit(device):
    draw = Draw()
    x = draw.integers(-7, 7, 2**17, 64).to(device, FP32)
    picks = draw.integers(0, len(x) - 1, 2**16, 2, dtype=torch.int64).to(device)
    oracles.assert_same(_ops.sum_rows(x, picks), x[picks].sum(1) + 0.0)


# In float32 both have the same codes, but for a rare value on the edge between two.
SAME_CODES = 2**-7


@pytest.mark.parametrize(
    ("activation", "recipe"),
    [
        ("silu", Recipe("fp8_block")),
        ("swiglu_oai", Recipe("fp8")),
        ("gelu_tanh", Recipe("mxfp4", with_rht=True)),
    ],
    ids=["silu", "swiglu_oai", "gelu_tanh"],
)
def test_the_layer_is_its_grouped_layers_around_the_gate(device, activation, recipe):
    (floats, layer), inputs = pair(device, activation), routed(device)
    assert_near(
        step(layer, layer, recipe, *inputs), step(floats, floats, recipe, *inputs), SAME_CODES
    )


def test_each_backend_gives_the_references_layer(backend):
    (_, layer), inputs = pair(backend.device), routed(backend.device, 20)
    with qgemm.backend("reference"):
        expected = step(layer, layer, Recipe("fp8_block"), *inputs)
    # FP8 tensor cores keep 13 bits, which moves some hidden units to the next code.
    share = 2**-5 if backend.device.type == "cuda" else SAME_CODES
    assert_near(step(layer, layer, Recipe("fp8_block"), *inputs), expected, share)


@some_recipes("fp8_block", "mxfp8_floor", "hifloat8", "plain")
def test_the_layer_is_near_float64(device, recipe):
    (floats, layer), inputs = pair(device, "gelu", BF16), routed(device, dtype=BF16)
    results = step(layer, layer, recipe, *inputs)
    assert [each.dtype for each in results] == [BF16, BF16, FP32, BF16, BF16]
    wide = (each.double() if each.is_floating_point() else each for each in inputs)
    # Each meets up to six roundings to E4M3, within 2^-4, or else to bfloat16.
    assert_near(results, step(floats.double(), floats, None, *wide), 2**-3 if recipe else 2**-6)


def test_no_pass_stores_the_gate_or_a_copy_of_the_tokens(device):
    (_, layer), inputs = pair(device), routed(device)
    with autocast(None):  # which keeps the backward pass on this thread
        calls = qgemm.explain(step, layer, layer, Recipe("fp8_block"), *inputs).calls
    ops = [call.op for call in calls]
    counts = {"quantize_groups": 4, "quantize_dual": 2, "grouped_mm": 4, "wgrad": 2, "reduce": 2}
    assert {op: ops.count(op) for op in ops} == counts


@pytest.mark.parametrize(
    "wanted", ["x", "weights", "gate_up_proj", "gate_up_proj_bias", "down_proj"]
)
def test_one_input_alone_may_need_a_gradient(device, wanted):
    (_, layer), (x, ids, weights, dy) = pair(device, "swiglu_oai"), routed(device, 20)
    leaves = {"x": x, "weights": weights, **dict(layer.named_parameters())}
    _, *grads = step(layer, layer, Recipe("fp8_block"), x, ids, weights, dy)
    for name, leaf in leaves.items():
        leaf.requires_grad_(name == wanted)
    with autocast(Recipe("fp8_block")):
        (grad,) = torch.autograd.grad(layer(x, ids, weights), leaves[wanted], dy)
    oracles.assert_same(grad, grads[list(leaves).index(wanted)])


def test_a_bad_token_spoils_only_its_own_row_and_experts(device):
    (_, layer), (x, ids, weights, dy) = pair(device, "swiglu_oai"), routed(device, 20)
    ids[3], x[3, 5], dy[3, 7] = ids.new_tensor([1, -1]), torch.nan, torch.nan
    weights[ids < 0] = torch.nan
    y, dx, d_weights, *of_parameters = step(layer, layer, Recipe("fp8_block"), x, ids, weights, dy)
    for result, bad in (
        *((each, 3) for each in (y, dx, d_weights)),
        *((g, 1) for g in of_parameters),
    ):
        assert result.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [bad]


def test_no_tokens_give_gradients_of_zero(backend):
    _, layer = pair(backend.device)
    y, _, _, *grads = step(layer, layer, Recipe("fp8_block"), *routed(backend.device, 0))
    assert y.shape == (0, HIDDEN) and not any(each.any() for each in grads)


def test_a_second_derivative_is_refused(device):
    (_, layer), (x, ids, weights, dy) = pair(device), routed(device, 20)
    with autocast(Recipe("fp8_block")):
        y = layer(x.requires_grad_(), ids, weights)
    (dx,) = torch.autograd.grad(y, x, dy, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        (dx.sum() + x.sum()).backward()


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_one_compiled_graph_serves_every_count_of_tokens(device, activation):
    torch.compiler.reset()
    (_, layer), recipe = pair(device, activation), Recipe("fp8_block")
    compiler = "inductor" if device.type == "cuda" and activation == "silu" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (70, 131):
        inputs = routed(device, tokens)
        with torch.compiler.set_stance("default" if tokens == 70 else "fail_on_recompile"):
            results = step(compiled, layer, recipe, *inputs)
        assert_near(results, step(layer, layer, recipe, *inputs), 2**-20)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_a_graph_replays_with_new_tokens_and_routing(device, activation):
    (_, layer), inputs, recipe = pair(device, activation), routed(device), Recipe("fp8_block")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, layer, recipe, *inputs)
    for old, new in zip(inputs, routed(device, seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    for result, wanted in zip(results, step(layer, layer, recipe, *inputs), strict=True):
        oracles.assert_same(result, wanted)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :5], "^x has shape"),
        (0, lambda x: x[None], "^hidden_states has shape"),
        (1, lambda ids: ids[1:], "^top_k_index has shape"),
        (1, lambda ids: ids.float(), "^top_k_index has dtype"),
        (2, lambda weights: weights[:, :1], "^top_k_weights has shape"),
    ],
)
def test_a_bad_argument_is_named(index, change, message):
    inputs = routed("cpu", 5)[:3]
    inputs[index] = change(inputs[index])
    with autocast(Recipe()), pytest.raises(ValueError, match=message):
        pair("cpu")[1](*inputs)
