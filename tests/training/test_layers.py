"""Recipes and layers: what is in force when, torch.compile and `convert`."""

import contextlib
import copy
import threading

import pytest
import torch
from torch import nn

import qgemm
from qgemm import training
from qgemm.training import MXFP8MatMul, Recipe, autocast
from tests.ops.test_compile import opcheck
from tests.support import oracles
from tests.support.operands import BF16, FP32, Draw
from tests.training import training_oracles
from tests.training.training_cases import Problem, each_recipe, some_recipes


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        oracles.assert_same(result.detach(), wanted.detach())


def saved_by(call, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(*arguments), [tensor for tensor in saved if tensor.numel()]


@pytest.fixture
def problem(device):
    return Problem.draw([40], 48, 144, device)


@each_recipe
def test_need_grad_changes_what_is_kept_but_not_the_gradients(problem, recipe):
    x, weight = problem.x.view(2, 20, 144).requires_grad_(), problem.weight[0].requires_grad_()
    results = []
    for need_grad in (True, False):
        with autocast(recipe):
            y, saved = saved_by(MXFP8MatMul.apply, x, weight, need_grad)
        assert any(tensor.dtype == BF16 for tensor in saved) != need_grad
        results.append((y, *torch.autograd.grad(y, (x, weight), problem.dy.view(2, 20, 48))))
    assert_all_same(*results)


def test_outside_autocast_the_function_has_the_default_recipe_and_the_layer_none(problem):
    layer = problem.layer(grouped=False)
    y = MXFP8MatMul.apply(problem.x, layer.weight)
    training_oracles.assert_matches([y], problem._replace(bias=None).expected(Recipe())[:1])
    assert torch.equal(layer(problem.x), nn.functional.linear(problem.x, layer.weight, layer.bias))


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_gradient_that_nobody_needs_is_skipped(problem, wanted):
    inputs = problem.x, problem.weight[0]
    y, saved = saved_by(
        MXFP8MatMul.apply, *(t.requires_grad_(i == wanted) for i, t in enumerate(inputs))
    )
    assert len(saved) == 2  # the other operand's codes and scales
    with autocast(None):
        calls = qgemm.explain(y.backward, problem.dy).calls
    assert len(calls) == 2  # a quantizer and a GEMM
    training_oracles.assert_matches([inputs[wanted].grad], [problem.expected(Recipe())[1 + wanted]])


def test_autocast_nests_and_is_local_to_the_thread(problem):
    layer, results = problem.layer(grouped=False), []
    plain = layer(problem.x)
    with autocast(Recipe("fp8_block")):
        outer = layer(problem.x)
        with pytest.raises(KeyError), autocast(Recipe("mxfp4")):
            assert not torch.equal(layer(problem.x), outer)
            raise KeyError
        thread = threading.Thread(target=lambda: results.append(layer(problem.x)))
        thread.start()
        thread.join()
        results.append(layer(problem.x))
    assert not torch.equal(outer, plain)
    assert_all_same([*results, layer(problem.x)], [plain, outer, plain])


@some_recipes("fp8_block", "plain")
@pytest.mark.parametrize("grouped", [False, True])
def test_under_torchs_autocast_results_are_16_bit_and_gradients_are_not(device, recipe, grouped):
    problem = Problem.draw([40], 48, 144, device, FP32)
    with torch.autocast(device.type, BF16):
        results = problem.step(problem.layer(grouped), recipe, *[[40]][:grouped])
    assert [result.dtype for result in results] == [BF16, FP32, FP32, FP32]


def test_torchs_autocast_does_not_turn_integers_into_an_input():
    layer, ids = training.Linear(8, 8), torch.ones(4, 8, dtype=torch.int64)
    with torch.autocast("cpu"), autocast(Recipe()), pytest.raises(ValueError, match="x has dtype"):
        layer(ids)


@some_recipes("fp8", "plain")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("weight", (1, 6, 8)),
        ("weight", (3, 6, 8)),
        ("bias", (6,)),
        ("bias", (1, 6)),
        ("bias", (2, 1)),
    ],
)
def test_a_parameter_that_does_not_fit_the_groups_is_named(recipe, name, shape):
    layer = training.GroupedLinear(2, 8, 6)
    setattr(layer, name, nn.Parameter(torch.ones(shape)))
    with autocast(recipe), pytest.raises(ValueError, match=rf"{name} has shape .* shape \(2, "):
        layer(torch.ones(4, 8), [1, 3])


def test_a_bias_may_be_a_row(device):
    problem, recipe = Problem.draw([5], 16, 48, device, FP32), Recipe()
    layer = problem.layer(grouped=False)
    layer.bias = nn.Parameter(problem.bias)
    problem.check(problem.step(layer, recipe), recipe)


@some_recipes("mxfp4_rht", "fp8", "fp8_block")
@pytest.mark.parametrize("grouped", [False, True])
def test_one_compiled_graph_serves_every_m(device, recipe, grouped):
    torch.compiler.reset()
    layer = Problem.draw([0] * (1 + grouped), 48, 144, device).layer(grouped)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (131, 200, 301):
        problem = Problem.draw([m], 48, 144, device, seed=m)
        split = [torch.tensor([9, m - 9], device=device)][:grouped]
        with torch.compiler.set_stance("default" if m == 131 else "fail_on_recompile"):
            results = problem.step(layer, recipe, *split, call=compiled)
        assert_all_same(results, problem.step(layer, recipe, *split))


@some_recipes("fp8_block", "plain")
def test_a_compiled_layer_takes_a_list_of_counts_that_changes(device, recipe):
    torch.compiler.reset()
    layer = Problem.draw([0, 0], 16, 48, device, FP32).layer(grouped=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step, counts in enumerate(([5, 9], [7, 30], [20, 3], [0, 12], [140, 1])):
        problem = Problem.draw(counts, 16, 48, device, FP32)
        problem = problem._replace(weight=layer.weight.detach(), bias=layer.bias.detach())
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            problem.check(problem.step(layer, recipe, counts, call=compiled), recipe)


def test_a_compiled_function_follows_the_recipe_in_force(problem):
    def forward(x):
        with autocast(Recipe("mxfp4")):
            inner = MXFP8MatMul.apply(x, layer.weight)
        return inner + training.checkpoint(layer, x)

    torch.compiler.reset()
    layer = problem.layer(grouped=False)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    for recipe in (Recipe("fp8_block"), None, Recipe()):
        results = problem.step(layer, recipe, call=compiled)
        assert_all_same(results, problem.step(layer, recipe, call=forward))


def test_grouped_mm_has_gradients_when_compiled(device):
    def call(x):
        return qgemm.grouped_mm(x, layer.weight.mT, offsets=ends, bias=layer.bias)

    torch.compiler.reset()
    problem, ends = Problem.draw([9, 31], 48, 144, device), torch.tensor([9, 40], device=device)
    layer, compiled = problem.layer(True), torch.compile(call, fullgraph=True, backend="aot_eager")
    problem.check(problem.step(layer, None, call=compiled), None)


@pytest.mark.gpu
def test_inductor_gives_the_eager_gradients(device):
    torch.compiler.reset()
    problem, recipe = Problem.draw([9, 31], 48, 144, device), Recipe("fp8_block")
    layer, split = problem.layer(True), torch.tensor(problem.counts, device=device)
    problem.check(
        problem.step(layer, recipe, split, call=torch.compile(layer, fullgraph=True)), recipe
    )


@some_recipes("mxfp4_rht", "hifloat8")
def test_schemas_and_fake_kernels_match_the_ops(device, recipe):
    problem = Problem.draw([9, 31], 48, 144, device)
    x, w, dy = (
        training.GroupedTensor(t, [9, 31], recipe) for t in (problem.x, problem.weight, problem.dy)
    )
    gemm, over_tokens = training.general_grouped_gemm, {"layout": "NT", "group_type": 2}
    opcheck(lambda: training.GroupedTensor(problem.x, [9, 31], recipe).get_data("LN"))
    opcheck(lambda: [gemm(w, x, [9, 31])])
    opcheck(lambda: [gemm(x, dy, [9, 31], **over_tokens)])
    opcheck(lambda: [gemm(x, dy, [9, 31], problem.weight.float(), **over_tokens)])


def tiny_model(kind, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    experts = {"num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
    options = {
        "gpt2": {},
        "qwen3_moe": {**experts, "num_experts": 4, "moe_intermediate_size": 24},
        "gpt_oss": {**experts, "num_local_experts": 4, "intermediate_size": 24},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | options[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "gpt_oss"])
def test_convert_swaps_what_quantize_model_would_and_keeps_the_parameters(kind):
    def swapped(other):
        kinds = {name: type(module) for name, module in other.named_modules()}
        return {n for n, module in original.named_modules() if kinds.get(n) is not type(module)}

    def gradients(model, recipe):
        with autocast(recipe):
            loss = model(ids, labels=ids).loss
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])

    original, ids = tiny_model(kind), Draw().integers(0, 63, 2, 24, dtype=torch.int64)
    model = copy.deepcopy(original)
    parameters = dict(model.named_parameters())
    assert training.convert(training.convert(model)) is model
    assert swapped(model) == swapped(qgemm.nn.quantize_model(copy.deepcopy(original))) != set()
    assert list(model.state_dict()) == list(original.state_dict())
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    expected = gradients(original, None)
    torch.testing.assert_close(gradients(model, None), expected)
    # A few roundings to E4M3, each within 2^-4.
    error = (gradients(model, Recipe("fp8_block")) - expected).norm() / expected.norm()
    assert 0 < error < 2**-3


@pytest.mark.parametrize("kind", ["linear", "parametrized", "conv1d"])
def test_convert_keeps_all_of_a_layers_state(kind):
    if kind == "conv1d":
        layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(6, 8)
    else:
        layer = nn.Linear(8, 6)
    if kind == "parametrized":
        nn.utils.parametrizations.weight_norm(layer)
    layer.register_buffer("steps", torch.zeros(()))
    layer.register_buffer("scratch", torch.zeros(()), persistent=False)
    model, x = nn.Sequential(layer), Draw().normal(4, 8)
    state = model.state_dict(keep_vars=True)
    kept = training.convert(model).state_dict(keep_vars=True)
    assert list(kept) == list(state) and all(kept[name] is state[name] for name in state)
    assert model[0] is not layer and model[0].scratch is layer.scratch
    gradients = (torch.autograd.grad(each(x).sum(), layer.parameters()) for each in (model, layer))
    torch.testing.assert_close(*gradients)
    weight = layer.weight.t() if kind == "conv1d" else layer.weight
    problem = Problem(x, weight[None], layer.bias[None], torch.zeros(4, 6), [4])
    with autocast(Recipe()):
        training_oracles.assert_matches([model(x)], problem.expected(Recipe())[:1])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_bound_recipe_holds_outside_autocast_and_yields_inside(problem, grouped, compiled):
    torch.compiler.reset()
    layer, split = problem.layer(grouped), [[40]][:grouped]
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for recipe in (None, Recipe("fp8_block"), Recipe("mxfp4")):
        assert training.convert(training.convert(layer, recipe=recipe)) is layer
        training_oracles.assert_matches([call(problem.x, *split)], problem.expected(recipe)[:1])
    for recipe in (Recipe("fp8"), None):
        problem.check(problem.step(layer, recipe, *split, call=call), recipe)


def test_a_recipe_is_not_bound_to_what_skip_names(problem):
    model = nn.ModuleDict({name: problem.layer(name == "c") for name in "abc"})
    training.convert(nn.Sequential(model), iter("bc"), recipe=Recipe())
    results = model["a"](problem.x), model["b"](problem.x), model["c"](problem.x, [40])
    expected = [problem.expected(recipe)[0] for recipe in (Recipe(), None, None)]
    training_oracles.assert_matches(results, expected)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_transformers_trainer_follows_a_bound_recipe(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    recipe, ids = Recipe("mxfp4"), Draw().integers(0, 63, 4, 24, dtype=torch.int64)

    def trained(bound=None, block=None, reentrant=None):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            gradient_checkpointing=reentrant is not None,
            gradient_checkpointing_kwargs={"use_reentrant": bool(reentrant)},
        )
        model = training.convert(tiny_model(kind), recipe=bound)
        rows = [{"input_ids": row, "labels": row} for row in ids]
        with contextlib.nullcontext() if bound else autocast(block):
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        return nn.utils.parameters_to_vector(model.parameters())

    expected = trained(block=recipe)
    assert not torch.equal(trained(), expected)
    for reentrant in (None, False, True):
        assert torch.equal(trained(recipe, reentrant=reentrant), expected)


def test_convert_leaves_what_skip_names():
    model = training.convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), skip="1")
    assert [type(layer) for layer in model] == [training.Linear, nn.Linear]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Recipe("fp4"), "format is 'fp4'"),
        (lambda x: Recipe("nvfp4"), "be 'fp8', 'fp8_block', 'mxfp8', 'mxfp4' or 'hifloat8'"),
        (lambda x: Recipe(fp8_format="e5m2"), "fp8_format is 'e5m2'"),
        (lambda x: Recipe(rounding="down"), "rounding is 'down'"),
        (lambda x: Recipe(with_rht=True), "with_rht is True. For format 'mxfp8'"),
        (lambda x: autocast("fp8").__enter__(), "recipe is 'fp8'"),
        (lambda x: MXFP8MatMul.apply(x, x.t()), r"x has shape \(4, 8\).*\(\.\.\., 4\)"),
        (lambda x: MXFP8MatMul.apply(x, x[0]), r"weight has shape \(8,\)"),
        (lambda x: MXFP8MatMul.apply(x.double(), x), "x has dtype torch.float64"),
        (
            lambda x: MXFP8MatMul.apply(x, qgemm.quantize(x, "fp8")),
            "weight has type QuantizedTensor",
        ),
        (lambda x: MXFP8MatMul.apply(x.to("meta"), x), "x is on device meta.*as weight is"),
        (lambda x: training.GroupedLinear(1, 8, 8)([x], [4]), "x has type list"),
        (lambda x: training.GroupedLinear(0, 8, 8), "num_gemms is 0"),
        (lambda x: training.GroupedLinear(3, 8, 8)(x, [2, 2]), "has 2 groups. It must have 3"),
        (lambda x: training.GroupedLinear(1, 8, 8)(x.half(), [4]), "x has dtype torch.float16"),
        (lambda x: training.convert(nn.Linear(8, 8), recipe="fp8"), "recipe is 'fp8'"),
        (lambda x: training.convert(x), "model has type Tensor"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 8))
