"""Every grouped kernel in the catalogue, and every schedule of it, forced in turn."""

from dataclasses import replace

import pytest
import torch

import qgemm
from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, UNMIXED, _plan, verify_a_thousand_replays
from tests.support.cases import each
from tests.support.expert_cases import (
    GROUPED_BF16,
    GROUPED_BLOCK,
    GROUPED_FP8,
    GROUPED_INT8,
    MOE_BF16,
    MOE_BLOCK,
    MOE_FP8,
    MOE_INT8,
    PROBLEMS,
)
from tests.support.operands import FP16, FP32, Draw, raw, verify_in_layout

pytestmark = pytest.mark.hopper

GROUPED = [index for index, tile in UNMIXED.items() if tile.grouped] or [0]


class Forced:
    """One kernel, and the calls that it can serve."""

    def __init__(self, index):
        self.index, self.kernel = index, CATALOGUE[index]
        self.tile = self.kernel.tile
        self.case, self.layer = GROUPED_FP8, MOE_FP8
        if self.tile.promoted:
            self.case, self.layer = GROUPED_BLOCK, MOE_BLOCK
        elif self.kernel.operands.name == "int8":
            self.case, self.layer = GROUPED_INT8, MOE_INT8
        # Every width that a tile can have, then groups of several tiles.
        self.sizes = [0, *range(3, self.tile.tokens + 32, 16), 0, 3 * self.tile.tokens + 1]

    def build(self, n, k, device, sizes=None, **options):
        sizes = sizes or self.sizes
        return self.case.with_sizes(sizes).build((sum(sizes) + 5, n, k), device, **options)

    def plans(self, arguments):
        (m, k), (groups, _, n) = arguments["a"].shape, arguments["b"].shape
        problem = _plan.Problem(
            m, n, k, self.kernel.operands, promoted=self.tile.promoted, groups=groups
        )
        device = _plan.Device(tuning.device_clusters())
        plans = _plan.candidates(problem, device, _plan.Pin(self.index))
        assert len(plans) >= 2
        return plans


@pytest.fixture(params=GROUPED, ids="kernel{:03}".format)
def forced(request):
    with tuning.pinned([request.param]):
        yield Forced(request.param)


def test_the_forced_kernel_is_the_one_that_runs(forced, device):
    (call,) = qgemm.explain(forced.case.verify, forced.build(144, 272, device)).calls
    assert call.backend == "hopper"
    assert call.kernels[0].startswith(f"grouped_gemm #{forced.index}: ")


@pytest.mark.parametrize(("tiles", "k"), [(3, 2448), (70, 272)], ids=["long_k", "many_waves"])
def test_every_schedule_gives_the_exact_result(forced, device, tiles, k):
    arguments = forced.build(tiles * forced.tile.channels - 8, k, device)
    first, *others = forced.plans(arguments)
    with tuning.pinned(first.pin):
        expected = raw(forced.case.verify(arguments)[0]).clone()
    for plan in others:
        arguments["out"].fill_(torch.nan)
        with tuning.pinned(plan.pin):
            assert torch.equal(raw(*forced.case.call(**arguments)), expected), str(plan)


@pytest.mark.parametrize("k", [512, 1424, 2560])
def test_rows_of_scales_that_start_on_16_bytes(forced, device, k):
    """TMA reads those, in batches of 8 steps."""
    forced.case.verify(forced.build(forced.tile.channels + 136, k, device))


def test_a_group_of_several_bands(forced, device):
    forced.case.verify(forced.build(400, 144, device, sizes=[7, 4500, 2049]))


@pytest.mark.parametrize(("out", "bias"), [(FP16, None), (FP32, FP32)], ids=str)
def test_every_output_and_bias_type(forced, device, out, bias):
    forced.case = replace(forced.case, out=out, bias=bias)
    forced.case.verify(forced.build(136, 400, device, exact=False))


def test_poison_past_ragged_edges_is_neither_read_nor_written(forced, device):
    for n, layout in ((137, "dense"), (136, "column_slice"), (136, "every_other_row")):
        verify_in_layout(forced.case, forced.build(n, 144, device), layout, device)


@pytest.mark.parametrize(
    ("shape", "gathers"), [((600, 144, 272), False), ((420, 48, 1152), True)], ids=str
)
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_layer_runs_on_it(forced, device, shape, gathers, cluster):
    with tuning.pinned([forced.index, 1, cluster]):
        (call,) = qgemm.explain(forced.layer.verify, forced.layer.build(shape, device)).calls
    assert ("gathering" in call.kernels[1]) == gathers
    assert ("gated" in call.kernels[1]) != forced.tile.promoted


@pytest.mark.parametrize("index", GROUPED, ids="kernel{:03}".format)
@pytest.mark.parametrize("shape", [(500, 384, 272), (90, 128, 640)], ids=str)
def test_a_layer_has_the_same_bits_on_every_kernel(device, index, shape):
    """Some join gate and up, or requantize them too, and the others leave that to a pass."""
    layer = Forced(index).layer
    arguments = layer.build(shape, device)
    gaussian = layer.dense_arguments(shape, device, Draw(index))
    with qgemm.batch_invariant():
        expected = raw(*layer.call(**gaussian))
        for cluster in (1, 2):
            with tuning.pinned([index, 1, cluster]):
                layer.verify(arguments)
                assert torch.equal(raw(*layer.call(**gaussian)), expected)


@each([MOE_FP8, MOE_INT8, MOE_BLOCK])
@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (1, 16, 16)),
        ({"experts": 40, "topk": 33, "x": FP16, "activation": "gelu"}, (1, 144, 272)),
        ({"experts": 16, "topk": 3, "activation": "swiglu_oai"}, (3, 784, 2064)),
        ({"topk": 1, "bias": False, "activation": "gelu_tanh"}, (1, 64, 32768)),
    ],
    ids=["least", "many_choices", "three_tokens", "longest_row"],
)
def test_few_tokens_take_the_gemv(case, device, changes, shape):
    case = replace(case, **changes)
    arguments = case.build(shape, device)
    verify_in_layout(case, arguments, "column_slice", device)
    (call,) = qgemm.explain(case.verify, arguments).calls
    assert [kernel.partition(",")[0] for kernel in call.kernels] == ["moe_gemv"] * 2


@pytest.mark.parametrize("topk", [2, 3, 9])
@pytest.mark.parametrize("choices", [1020, 1030, 8200, 70000])
def test_every_way_to_sort_and_to_sum_choices(device, topk, choices):
    case = replace(MOE_FP8, experts=11, topk=topk)
    arguments = case.build((choices // topk, 16, 128 if choices > 2000 else 4224), device)
    arguments["topk_ids"][::7, 1] = -1
    case.verify(arguments)


def test_a_thousand_replays_give_the_same_bits(forced, device):
    """They go round the kernel's schedules, back to back, so that launches overlap."""
    arguments = forced.build(8 * forced.tile.channels, 1024, device, exact=False)
    plans = forced.plans(arguments)
    outs = arguments["out"].expand(len(plans), -1, -1).clone()
    verify_a_thousand_replays(forced.case, arguments, plans, outs)


@each([GROUPED_FP8, GROUPED_INT8, GROUPED_BLOCK, PROBLEMS, MOE_FP8, MOE_INT8, MOE_BLOCK])
def test_8_bit_experts_get_native_kernels(case, device):
    (call,) = qgemm.explain(case.verify, case.build((30, 144, 272), device)).calls
    assert call.backend == "hopper"
    assert any(kernel.startswith("grouped_gemm") for kernel in call.kernels)


@each([GROUPED_BF16, MOE_BF16])
def test_other_experts_go_to_triton_and_explain_says_why(case, device):
    (call,) = qgemm.explain(case.verify, case.build((30, 144, 272), device)).calls
    assert call.backend == "triton"
    assert "only E4M3 and INT8" in call.reason
