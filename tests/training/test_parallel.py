"""Tensor parallelism and FSDP2's all-gather in FP8, on two gloo processes."""

import copy
import functools
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import qgemm
from qgemm import training
from qgemm.training import Recipe, autocast
from tests.support.operands import BF16, Draw
from tests.support.processes import run_two
from tests.training.test_layers import tiny_model

if not distributed.is_available():
    pytest.skip("torch was built without torch.distributed", allow_module_level=True)

from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BLOCK = Recipe("fp8_block")
CASES = {}
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def case(**variants):
    """Both ranks run the function, once with each variant's arguments."""

    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            CASES[f"{function.__name__} {name}".strip()] = function, arguments
        return function

    return register


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def state_of(model):
    return {name: whole(each) for name, each in model.state_dict().items()}


def mlp(recipe=BLOCK, width=256):
    torch.manual_seed(0)
    layers = nn.Linear(48, width), nn.ReLU(), nn.Linear(width, 40)
    return training.convert(nn.Sequential(*layers), recipe=recipe)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def losses(model, steps=4):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.5), []
    x, target = Draw().normal(2, 20, 48), Draw(1).normal(2, 20, 40)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


@case(
    blocks=(BLOCK, 256, 1e-5),
    mx=(Recipe("mxfp4"), 64, 1e-5),
    compiled=(BLOCK, 256, 1e-5, True),
    rows=(Recipe("fp8"), 64, 2**-8),
)
def tensor_parallel_follows_the_loss(mesh, recipe, width, tolerance, compiled=False):
    """Shards of whole blocks have the same codes, so only the order of float32 sums differs.

    Half a row has its own scale, and its roundings of up to 2^-4 average out over 1600 results.
    """
    expected, model = losses(mlp(recipe, width)), split(mlp(recipe, width), mesh)
    if compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(losses(model), expected, rtol=tolerance, atol=0)
    assert expected[-1] < 0.95 * expected[0]
    assert not torch.allclose(losses(mlp(None, width)), expected, rtol=1e-5, atol=0)


@case(
    columns=((), Shard(0), Replicate()),
    rows=((), Shard(1), Replicate()),
    tokens=((), Replicate(), Shard(0)),
    gathered_tokens=((), Shard(0), Shard(0)),
    grouped_columns=((3,), Shard(1), Replicate()),
    grouped_rows=((3,), Shard(2), Shard(1)),
    grouped_whole=((3,), Replicate(), Shard(0)),
)
def sharded_layers_give_the_same_gradients(mesh, groups, placement, of_x):
    """Small integers, with shards of whole MX blocks, so that every sum is exact."""
    draw, counts = Draw(), [[9, 0, 55]][: len(groups)]
    shapes = (64, 128), (*groups, 64, 128), (*groups, 64), (64, 64)
    *inputs, dy = (draw.integers(-20, 20, *shape).float() for shape in shapes)
    layer = training.GroupedLinear(3, 128, 64) if groups else training.Linear(128, 64)
    placements, results = (of_x, placement, Replicate()), []
    sharded = [distribute_tensor(t, mesh, [p]) for t, p in zip(inputs, placements, strict=True)]
    for tensors in (inputs, sharded):
        x, layer.weight, layer.bias = leaves = [nn.Parameter(each) for each in tensors]
        with autocast(Recipe()):
            y = whole(layer(x, *counts))
        results.append([y, *map(whole, torch.autograd.grad(y, leaves, dy))])
    assert_equal(*results)


@case()
def uneven_shards_may_be_converted_afterwards(mesh):
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 5), Draw().normal(7, 32)
    style = ColwiseParallel(output_layouts=Replicate())
    model = parallelize_module(nn.Sequential(copy.deepcopy(layer)), mesh, {"0": style})
    results = (training.convert(each, recipe=Recipe())(x) for each in (model, layer))
    torch.testing.assert_close(*results)


@case(plain=(None,), coded=(Recipe(),))
def expert_parallel_gives_the_same_gradients(mesh, recipe):
    """Under a recipe a weight's gradient has other blocks of tokens, and is not compared."""

    def gradients(experts):
        experts, x = training.convert(experts, recipe=recipe), Draw().normal(6, 32)
        y = experts(x.requires_grad_(), ids, Draw(1).normal(6, 2))
        inputs = [x] if recipe else [x, *experts.parameters()]
        return y, *map(whole, torch.autograd.grad(y.sum(), inputs))

    ids = torch.tensor([[0, 3], [1, 2], [2, 3], [3, 1], [1, 0], [2, 1]])
    one, two = (tiny_model("gpt_oss").model.layers[0].mlp.experts for _ in range(2))
    found = gradients(parallelize_module(two, mesh, qgemm.nn.ExpertParallel()))
    torch.testing.assert_close(found, gradients(one))


@case()
def a_bad_dtensor_is_named(mesh):
    layer, x = training.GroupedLinear(2, 8, 8, bias=False), torch.ones(4, 8)
    with pytest.raises(ValueError, match="weight has type Parameter"):
        layer(distribute_tensor(x, mesh), [1, 3])
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="x has type Tensor"):
        layer(x, [1, 3])
    with pytest.raises(ValueError, match="weight has the placements"):
        layer(distribute_tensor(x, mesh), [1, 3])


class Mixed(nn.Module):
    """Two ranks can gather `first` and `experts` as codes. The others' shards cut blocks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.experts = nn.Linear(48, 256), training.GroupedLinear(2, 256, 130)
        self.cut, self.uneven = nn.Linear(130, 144), nn.Linear(144, 7)
        training.convert(self, recipe=BLOCK)

    def forward(self, x):
        return self.uneven(self.cut(training.checkpoint(self.experts, self.first(x), [9, 31])))


def shard(model, mesh, **options):
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, ranks, optimizer=torch.optim.SGD):
    """Each rank has its own tokens. Halving is exact, and a sum of two has one order."""
    step, found = optimizer(model.parameters(), lr=2**-4), {rank: [] for rank in ranks}
    for seed in range(3):
        step.zero_grad()
        for rank in ranks:
            loss = model(Draw(2 * seed + rank).normal(40, 48)).square().mean()
            (loss / len(ranks)).backward()
            found[rank].append(loss.detach())
        step.step()
    return found[distributed.get_rank()], state_of(model)


@case(
    sgd=(torch.optim.SGD,),
    foreach=(functools.partial(torch.optim.AdamW, foreach=True),),
    compiled=(torch.optim.SGD, True),
)
def fp8_all_gather_gives_the_bits_of_one_process(mesh, optimizer, compiled=False):
    model = training.enable_fp8_all_gather(Mixed())
    for layer in (model.first, model.experts) if compiled else ():
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    found = train(shard(model, mesh), [mesh.get_rank()], optimizer)
    assert_equal(found, train(Mixed(), [0, 1], optimizer))


@case(
    bf16=({"mp_policy": MixedPrecisionPolicy(BF16, torch.float32)},),
    fused=({}, functools.partial(torch.optim.AdamW, fused=True)),
    kept=({"reshard_after_forward": False},),
    columns=({"shard_placement_fn": lambda p: Shard(p.dim() - 1) if p.dim() > 1 else None},),
)
def fp8_all_gather_follows_fsdps_options(mesh, options, optimizer=torch.optim.SGD):
    models = [shard(m, mesh, **options) for m in (Mixed(), training.enable_fp8_all_gather(Mixed()))]
    assert_equal(*(train(model, [mesh.get_rank()], optimizer) for model in models))


@case(tensor=((1, 2),), data=((2, 1),))
def fp8_all_gather_works_on_a_mesh_of_two_axes(_, sizes):
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("data", "tensor"))
    model = training.enable_fp8_all_gather(split(mlp(), mesh["tensor"]))
    found = losses(fully_shard(model, mesh=mesh["data"]))
    torch.testing.assert_close(found, losses(mlp()), rtol=1e-5, atol=0)


@case(conv1d=("gpt2", {"hidden_size": 256}), experts=("qwen3_moe", {}), transposed=("gpt_oss", {}))
def fp8_all_gather_serves_transformers_layers(mesh, kind, sizes):
    def results(model):
        (loss := model(ids, labels=ids).loss).backward()
        gradients = [whole(each.grad) for each in model.parameters()]
        with torch.no_grad():
            return loss, gradients, model(ids).logits

    ids, model = Draw().integers(0, 63, 2, 12, dtype=torch.int64), tiny_model(kind, **sizes)
    other = copy.deepcopy(training.convert(model, recipe=BLOCK))
    fully_shard(training.enable_fp8_all_gather(other), mesh=mesh)
    assert_equal(results(other), results(model))
    with autocast(None), pytest.raises(RuntimeError, match="gathered in FP8"):
        other(ids)


@case()
def codes_are_gathered_and_freed_and_not_quantized_again(mesh):
    layer = training.enable_fp8_all_gather(training.convert(nn.Linear(128, 256), recipe=BLOCK))
    fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    x, saved = Draw().normal(8, 128).requires_grad_(), []
    with torch.profiler.profile(record_shapes=True) as profile:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = layer(x)
        (codes,) = (each for each in saved if each.numel() == 128 * 256)
        assert codes.untyped_storage().nbytes() == 0
        y.sum().backward()
    shapes = {"qgemm::_quantize": [], "qgemm::_quantize_dual": [], "gloo:all_gather": []}
    for event in profile.events():
        shapes.get(event.name, []).extend(event.input_shapes[:1])
    assert shapes["qgemm::_quantize"] == 2 * [[128, 128]]  # this rank's shard, at each gather
    assert shapes["qgemm::_quantize_dual"] == [[8, 128], [8, 256]]
    assert shapes["gloo:all_gather"] == 2 * [[128 * 128 + 4 + 128 * 4]]  # codes, a scale, the bias
    with autocast(Recipe("fp8")), pytest.raises(RuntimeError, match="'fp8' needs the values"):
        layer(x)
    with pytest.raises(ValueError, match="before fully_shard"):
        training.enable_fp8_all_gather(layer)


@case()
def micro_batches_share_the_codes_that_fsdp_keeps(mesh):
    layer = training.enable_fp8_all_gather(training.convert(nn.Linear(128, 256), recipe=BLOCK))
    fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    with torch.profiler.profile() as profile:
        for is_last in (False, False, True):
            layer.set_reshard_after_backward(is_last)
            training.checkpoint(layer, Draw().normal(8, 128).requires_grad_()).sum().backward()
    assert [event.name for event in profile.events()].count("qgemm::_quantize") == 1


@case()
def a_model_may_be_evaluated_in_inference_mode_and_leave_a_layer_idle(mesh):
    def results(model):
        fully_shard(model, mesh=mesh)
        model[1].forward = lambda x: x
        (y := model(x)).sum().backward()
        gradient = whole(model[0].weight.grad)
        with torch.inference_mode():
            return y, gradient, model(x)

    x, conv1d = Draw().normal(4, 256), pytest.importorskip("transformers.pytorch_utils").Conv1D
    torch.manual_seed(0)
    model = training.convert(nn.Sequential(conv1d(256, 256), nn.Linear(256, 256)), recipe=BLOCK)
    other = training.enable_fp8_all_gather(copy.deepcopy(model))
    assert_equal(results(other), results(model))


@case()
def every_change_of_a_sharded_weight_is_seen(mesh):
    with torch.device("meta"):
        model = shard(training.enable_fp8_all_gather(Mixed()), mesh)
    model.to_empty(device="cpu")
    single, x, folder = Mixed(), Draw().normal(40, 48), Path(sys.argv[2], "checkpoint")
    dcp.save(
        shard(training.enable_fp8_all_gather(Mixed()), mesh).state_dict(), checkpoint_id=folder
    )
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert all(type(each.to_local()) is torch.Tensor for each in model.state_dict().values())
    for change in (
        lambda model: None,
        lambda model: model.first.weight.data.mul_(3),
        lambda model: model.load_state_dict({k: v + 0.01 for k, v in model.state_dict().items()}),
        lambda model: model.load_state_dict(
            {k: 2 * v for k, v in model.state_dict().items()}, assign=True
        ),
    ):
        change(model), change(single)
        with torch.no_grad():
            assert_equal(model(x), single(x))
    with autocast(None), pytest.raises(RuntimeError, match="gathered in FP8"):
        model(x)


def work(rank, folder):
    distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), world_size=2, rank=rank
    )
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, (function, arguments) in CASES.items():
        try:
            function(mesh, *arguments)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    torch.save(failures, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("ranks")
    run_two(lambda rank: ["-m", __name__, str(rank), folder])
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(failures, name):
    for of_rank in failures:
        assert name not in of_rank, of_rank[name]


def test_marked_weights_train_as_ever_without_fsdp():
    model = training.enable_fp8_all_gather(training.enable_fp8_all_gather(mlp()))
    assert_equal(losses(copy.deepcopy(model)), losses(mlp()))
    with torch.inference_mode():
        assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    assert_equal(model.to(BF16).state_dict(), mlp().to(BF16).state_dict())


def test_tied_skipped_and_otherwise_bound_weights_are_not_marked():
    model = nn.Sequential(*(training.Linear(8, 8) for _ in range(5)))
    model[1].weight = model[0].weight
    training.convert(model[2], recipe=Recipe("fp8"))
    before = [layer.weight for layer in model]
    training.enable_fp8_all_gather(model, skip="3")
    assert [layer.weight is old for layer, old in zip(model, before, strict=True)] == [
        *[True] * 4,
        False,
    ]
    with pytest.raises(ValueError, match="Call convert first"):
        training.enable_fp8_all_gather(nn.Linear(8, 8))


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
