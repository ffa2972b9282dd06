"""y, dx and dw of the training layers, beside float64 GEMMs of the quantized operands."""

import random

import pytest
import torch

import qgemm
from qgemm import training
from tests.support import oracles
from tests.support.operands import BF16, FP16, FP32, place, poison_allocator
from tests.training import training_oracles
from tests.training.training_cases import COUNTS, Problem, each_recipe, some_recipes

both_layers = pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])


@each_recipe
def test_a_dense_layer_matches_the_oracle(backend, recipe):
    Problem.draw([144], 48, 160, backend.device).verify(recipe, grouped=False)


@some_recipes("mxfp8", "mxfp4", "mxfp4_rht", "hifloat8", "fp8", "fp8_block", "plain")
def test_ragged_and_empty_groups_match_the_oracle(backend, recipe):
    poison_allocator(backend.device)
    Problem.draw(COUNTS, 16, 144, backend.device, spare=3).verify(recipe, grouped=True)


@some_recipes("mxfp4_rht", "fp8", "fp8_block", "plain")
def test_odd_sizes_in_float32_match_the_oracle(backend, recipe):
    Problem.draw([5, 34], 131, 37, backend.device, FP32).verify(recipe, grouped=True)
    if recipe is not None:
        Problem.draw([39], 131, 37, backend.device, FP32).verify(recipe, grouped=False)


@pytest.mark.parametrize("seed", range(16))
def test_any_layer_matches_the_oracle(seed):
    choose = random.Random(seed)
    counts = choose.choices([0, 1, 15, 16, 17, 32, 127, 128, 129], k=choose.randint(1, 4))
    n, k = choose.choices([1, 31, 64, 129, 257], k=2)
    problem = Problem.draw(counts, n, k, "cpu", choose.choice([BF16, FP16, FP32]), seed=seed)
    problem.verify(list(training_oracles.RECIPES.values())[seed % 8], grouped=len(counts) > 1)


@pytest.mark.triton
@pytest.mark.parametrize("counts", [[0, 130, 3], [144]], ids=str)
def test_a_program_takes_a_run_of_tiles(monkeypatch, device, counts):
    from qgemm._backends.triton.runtime import traits

    alone, recipe = traits.of(device)._replace(processors=1), training.Recipe("fp8_block")
    monkeypatch.setattr(traits, "of", lambda device: alone)
    problem = Problem.draw(counts, 144, 656, device)
    layer = problem.layer(grouped := len(counts) > 1)
    with training.autocast(recipe):
        y = layer(problem.x, *[counts][:grouped])
    poison_allocator(device)
    with qgemm.backend("triton"):
        dw = torch.autograd.grad(y, layer.weight, problem.dy)
    training_oracles.assert_matches(dw, problem.expected(recipe)[2:])


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore:invalid value")  # numpy's, in a branch that is not taken
@some_recipes("fp8", "fp8_block")
@pytest.mark.parametrize("row", ["ada", "ascend"])
def test_devices_with_fewer_features_match_the_oracle(monkeypatch, device, recipe, row):
    from qgemm._backends.triton.runtime import traits

    lesser = traits.TABLE[row]._replace(fp8=traits.TABLE[row].fp8 and traits.of(device).fp8)
    monkeypatch.setattr(traits, "of", lambda device: lesser)
    with qgemm.backend("triton"):
        Problem.draw([0, 131, 3], 16, 48, device, spare=2).verify(recipe, grouped=True)


def test_more_groups_than_one_load_holds(backend):
    counts = [0] * 255 + [2, 0, 3]
    dy, x = Problem.draw(counts, 16, 16, backend.device)[3::-3]
    result = training.general_grouped_gemm(x, dy, counts, layout="NT", group_type=2, out_dtype=FP32)
    pairs = zip(dy.double().split(counts), x.double().split(counts), strict=True)
    assert torch.equal(result.double(), torch.stack([a.t() @ b for a, b in pairs]))


@some_recipes("mxfp4_rht", "hifloat8", "fp8", "fp8_block")
@both_layers
@pytest.mark.parametrize("sizes", [(0, 48, 48), (5, 0, 48), (5, 48, 0)], ids=str)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_an_axis_may_be_empty(backend, recipe, grouped, sizes):
    tokens, n, k = sizes
    poison_allocator(backend.device)
    Problem.draw([0, tokens] if grouped else [tokens], n, k, backend.device).verify(recipe, grouped)


@some_recipes("mxfp8", "fp8", "fp8_block", "plain")
def test_a_bad_token_spoils_only_its_own_row_and_group(backend, recipe):
    problem = Problem.draw([3, 5, 4], 16, 48, backend.device, spare=2)
    layer = problem.layer(grouped=True)
    clean = problem.step(layer, recipe, problem.counts)
    for rows in (problem.x, problem.dy):
        rows[4, 7], rows[12:] = torch.inf, torch.nan
    spoiled = problem.step(layer, recipe, problem.counts)
    for result, expected, bad in zip(spoiled, clean, (4, 4, 1, 1), strict=True):
        others = [index for index in range(len(result)) if index != bad]
        oracles.assert_same(result.detach()[others], expected.detach()[others])
        assert not result[bad].isfinite().all()


def test_an_empty_groups_gradient_is_zero_under_a_scale_that_is_nan(backend):
    problem = Problem.draw([0, 5], 16, 48, backend.device)
    problem.x[0, 0] = torch.nan
    dw = problem.step(problem.layer(True), training.Recipe("hifloat8"), problem.counts)[2]
    assert not dw[0].any() and dw[1].isnan().all()


@some_recipes("fp8", "plain")
@pytest.mark.parametrize("layout", ["offset_by_one", "transposed"])
def test_views_give_the_contiguous_result(backend, recipe, layout):
    problem = Problem.draw([3, 34], 48, 144, backend.device)
    placed = Problem(*(place(tensor, layout) for tensor in problem[:4]), problem.counts)
    split = place(torch.tensor(problem.counts, device=backend.device), "every_other_column")
    problem.check(placed.step(placed.layer(True), recipe, split), recipe)


@pytest.mark.triton
def test_kernels_clamp_groups_that_a_device_holds(device):
    problem = Problem.draw([7, 0, 13], 48, 144, device)
    recipe, wild = training.Recipe("fp8_block"), torch.tensor([7, -3, 2**40], device=device)
    with qgemm.backend("triton"):
        problem.check(problem.step(problem.layer(True), recipe, wild), recipe)


@pytest.mark.parametrize("transposed", [True, False])
def test_grouped_mm_has_gradients(backend, transposed):
    problem = Problem.draw(COUNTS, 48, 144, backend.device, spare=3)
    layer, ends = problem.layer(True), torch.tensor(COUNTS, device=backend.device).cumsum(0)

    def call(x):
        b = layer.weight.mT if transposed else layer.weight.mT.contiguous()
        return qgemm.grouped_mm(x, b, offsets=ends, bias=layer.bias)

    problem.check(problem.step(layer, None, call=call), None)


@pytest.mark.gpu
@some_recipes("mxfp4_rht", "hifloat8", "fp8", "fp8_block", "plain")
def test_a_graph_replays_with_new_values_and_groups(device, recipe):
    problem = Problem.draw(COUNTS, 48, 144, device)
    layer, split = problem.layer(True), torch.tensor(COUNTS, device=device)
    graph = torch.cuda.CUDAGraph()
    with qgemm.backend("triton"), torch.cuda.graph(graph):
        results = problem.step(layer, recipe, split)
    fresh = Problem.draw(COUNTS[::-1], 48, 144, device, seed=1)
    for held, new in zip((*problem[:4], split), (*fresh[:4], split.flip(0)), strict=True):
        held.copy_(new)
    graph.replay()
    fresh.check(results, recipe)


@pytest.mark.gpu
def test_offsets_pass_32_bits(device, spare_memory):
    tokens, recipe = 2**19 + 64, training.Recipe("fp8_block")
    last = Problem.draw([64], 16, 4096, device)
    x, dy = (torch.nn.functional.pad(rows, (0, 0, tokens - 64, 0)) for rows in (last.x, last.dy))
    whole = Problem(x, last.weight.repeat(2, 1, 1), last.bias.repeat(2, 1), dy, [tokens - 64, 64])
    y, dx, dw, db = whole.step(whole.layer(True), recipe, whole.counts)
    last.check((y[-64:], dx[-64:], dw[1], db[1]), recipe)
