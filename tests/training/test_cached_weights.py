"""`cached_weights`: a weight is quantized once, and its codes are never stale."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import qgemm
from qgemm import training
from qgemm.training import Recipe, cached_weights
from tests.support.operands import FP32
from tests.training.test_experts import pair, routed, step
from tests.training.test_layers import assert_all_same
from tests.training.training_cases import Problem, some_recipes

RECIPE = Recipe("fp8_block")


@pytest.fixture
def problem(device):
    return Problem.draw([40], 48, 144, device, FP32)


@pytest.fixture
def layer(problem):
    return copy.deepcopy(problem.layer(grouped=False))  # whose weight is no view


def quantizers(call, *arguments, **options):
    with training.autocast(None):  # which keeps the backward pass on this thread
        calls = qgemm.explain(call, *arguments, **options).calls
    return sum(each.op.startswith("quantize") for each in calls)


def check(problem, layer, recipe=RECIPE, **options):
    """Against the oracle, for the values that the weight has now."""
    results = problem.step(layer, recipe, **options)
    now = {name: each.detach().clone()[None] for name, each in layer.named_parameters()}
    problem._replace(**now).check(results, recipe)


@some_recipes("fp8_block", "fp8", "mxfp4_rht")
def test_later_micro_batches_quantize_no_weight(problem, layer, recipe):
    expected = problem.step(layer, recipe)
    with cached_weights():
        with cached_weights():
            assert quantizers(problem.step, layer, recipe) == 3
        assert quantizers(problem.step, layer, recipe) == 2
        assert_all_same(problem.step(layer, recipe), expected)
    assert quantizers(problem.step, layer, recipe) == 3
    assert "data" not in vars(nn.Parameter)


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_experts_keep_both_stacks_in_either_layout(device, activation):
    (_, layer), inputs = pair(device, activation), routed(device, 20)
    expected = step(layer, layer, RECIPE, *inputs)
    with cached_weights():
        assert [quantizers(step, layer, layer, RECIPE, *inputs) for _ in range(2)] == [6, 4]
        assert_all_same(step(layer, layer, RECIPE, *inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_takes_the_codes_of_the_forward_pass(problem, layer, reentrant):
    def train():
        with training.autocast(RECIPE):
            x = problem.x.detach().requires_grad_()
            training.checkpoint(layer, x, use_reentrant=reentrant).backward(problem.dy)

    with cached_weights():
        assert quantizers(train) == 4  # x twice, the weight and dy
    assert_all_same([layer.weight.grad], problem.step(layer, RECIPE)[2:3])


def stepping(kind, **options):
    def change(layer):
        layer.weight.grad = torch.ones_like(layer.weight)
        kind([layer.weight], lr=0.5, **options).step()

    return change


def in_place(layer):
    with torch.no_grad():
        layer.weight.neg_()


def loading(**options):
    return lambda layer: layer.load_state_dict(
        {name: -each for name, each in layer.state_dict().items()}, **options
    )


def replacing_twice(layer):
    """The second time, perhaps by the memory that it first had."""
    for factor in (-1, 2):
        layer.weight.data = factor * layer.weight.detach()


CHANGES = {
    "sgd": stepping(torch.optim.SGD, foreach=False),
    "foreach": stepping(torch.optim.AdamW, foreach=True),
    "fused": stepping(torch.optim.AdamW, fused=True),
    "fused_sgd": stepping(torch.optim.SGD, fused=True),
    "in_place": in_place,
    "detached": lambda layer: layer.weight.detach()[3].neg_(),
    "through_data": lambda layer: layer.weight.data.neg_(),
    "new_data": replacing_twice,
    "load": loading(),
    "assign": loading(assign=True),
    "cast": lambda layer: layer.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("block", [cached_weights, contextlib.nullcontext])
def test_a_weight_that_has_changed_is_quantized_again(problem, layer, block, change):
    with block():
        check(problem, layer)
        change(layer)
        assert quantizers(check, problem, layer) == 3


def test_a_weight_whose_memory_has_another_owner_is_never_kept(problem, layer):
    alias = layer.weight.data
    with cached_weights():
        check(problem, layer)
        alias.neg_()
        del alias
        check(problem, layer)


def test_another_recipe_or_inference_mode_gets_codes_of_its_own(problem, layer):
    with cached_weights():
        with torch.inference_mode(), training.autocast(RECIPE):
            layer(problem.x)
        for recipe in (RECIPE, Recipe("mxfp4"), Recipe("mxfp4", rounding="floor")):
            check(problem, layer, recipe)


def test_a_compiled_layer_quantizes_on_each_call(problem, layer):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with cached_weights():
        for _ in range(2):
            check(problem, layer, call=compiled)
            layer.weight.data.neg_()


def test_fsdp2_gathers_a_changed_shard_into_the_same_memory(problem, layer, tmp_path):
    from torch.distributed.fsdp import fully_shard

    problem, layer = Problem.draw([40], 48, 144, "cpu", FP32), layer.cpu()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        sharded = fully_shard(copy.deepcopy(layer), mesh=mesh)
        with cached_weights(), training.autocast(RECIPE):
            for _ in range(2):
                y = sharded(problem.x)
                assert_all_same([y], [layer(problem.x)])
                y.backward(problem.dy)
                sharded.weight.detach().to_local().neg_()
                in_place(layer)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_a_graph_that_writes_a_weight_is_noticed(problem, layer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        in_place(layer)
    with cached_weights():
        check(problem, layer)
        graph.replay()
        check(problem, layer)


@pytest.mark.gpu
@pytest.mark.parametrize("inside", [False, True])
def test_a_graph_quantizes_the_weight_that_it_finds(problem, layer, inside):
    graph = torch.cuda.CUDAGraph()
    with cached_weights():
        check(problem, layer)
        with torch.cuda.graph(graph), cached_weights() if inside else contextlib.nullcontext():
            for _ in range(2):
                results = [each.detach() for each in problem.step(layer, RECIPE)]
        check(problem, layer)
    in_place(layer)
    graph.replay()
    assert_all_same(results, problem.step(layer, RECIPE))
