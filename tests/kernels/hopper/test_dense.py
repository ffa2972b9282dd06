"""Every dense kernel in the catalogue, and every schedule of it, forced in turn."""

import dataclasses
import importlib.util

import pytest
import torch

import qgemm
from qgemm._backends import tuning
from tests.ops.test_memory import verify_in_layout
from tests.ops.test_shapes import far_apart
from tests.support import graphs, oracles
from tests.support.cases import CORE_GEMMS, GEMMS, Gemm
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, INT8, place, raw

pytestmark = pytest.mark.hopper

_plan = importlib.util.find_spec("qgemm._plan") and importlib.import_module("qgemm._plan")
CATALOGUE = _plan.CATALOGUE if _plan else []
EXTENDED = [i for i, kernel in enumerate(CATALOGUE) if kernel.tile.extended]
UNMIXED = {
    i: each.tile for i, each in enumerate(CATALOGUE) if each.decoder < 0 and i not in EXTENDED
}
DENSE = [index for index, tile in UNMIXED.items() if not (tile.grouped or tile.sparse)] or [0]
CODES = {
    "e4m3": (E4M3, E4M3),
    "int8": (INT8, INT8),
    "e4m3_e5m2": (E4M3, E5M2),
    "e5m2_e4m3": (E5M2, E4M3),
    "e5m2": (E5M2, E5M2),
}


@dataclasses.dataclass
class Forced:
    """One kernel, and the calls that it can serve."""

    index: int

    def __post_init__(self):
        self.kernel = CATALOGUE[self.index]
        self.tile = self.kernel.tile
        self.a, self.b = CODES[self.kernel.operands.name]
        self.out = getattr(torch, self.kernel.output.name)
        self.case = Gemm(
            "every epilogue input",
            self.a,
            self.b,
            a_scales="block" if self.tile.promoted else "token",
            out=self.out,
            bias=self.out,
            zero_points="token" if self.a == INT8 else None,
        )
        # Ragged on every axis, over more than one tile.
        self.shape = (self.tile.tokens + 3, self.tile.channels + 136, 400)

    def adapted(self, case):
        """`case` with this kernel's codes and accumulation, or None if it cannot serve that."""
        if (case.a == INT8) != (self.a == INT8):
            return None
        if case.a_scales == "block" and not self.tile.promoted:
            return None
        case = dataclasses.replace(case, a=self.a, b=self.b, fast_accum=not self.tile.promoted)
        if self.kernel.cutlass:
            return dataclasses.replace(
                case, out=self.out, bias=case.bias and self.out, activation=None
            )
        return case

    def plans(self, shape):
        problem = _plan.Problem(
            *shape, self.kernel.operands, self.kernel.output, promoted=self.tile.promoted
        )
        return _plan.candidates(
            problem, _plan.Device(tuning.device_clusters()), _plan.Pin(self.index)
        )


@pytest.fixture(params=DENSE, ids="kernel{:03}".format)
def forced(request):
    with tuning.pinned([request.param]):
        yield Forced(request.param)


def test_the_forced_kernel_is_the_one_that_runs(forced, device):
    arguments = forced.case.build(forced.shape, device)
    (call,) = qgemm.explain(forced.case.verify, arguments).calls
    assert call.backend == "hopper"
    assert f" #{forced.index}: " in call.kernels[0]


def test_every_epilogue_and_output_type(forced, device):
    cases = list(filter(None, map(forced.adapted, GEMMS)))
    assert len(cases) >= 5
    for case in cases:
        case.verify(case.build(forced.shape, device, exact=False))


def test_every_schedule_gives_the_exact_result(forced, device):
    """The first shape is one wave with a long K, and the second several waves with a short one."""
    tokens, channels = forced.tile.tokens, forced.tile.channels
    for shape in ((2 * tokens + 5, 2 * channels + 8, 3472), (4 * tokens + 4, 120 * channels, 272)):
        arguments = forced.case.build(shape, device)
        inputs = {name: value for name, value in arguments.items() if name != "out"}
        expected = oracles.gemm(**inputs, block_scaled=forced.tile.promoted)
        plans = forced.plans(shape)
        assert plans
        for plan in plans:
            with tuning.pinned(plan.pin):
                (out,) = forced.case.call(out=arguments["out"].fill_(torch.nan), **inputs)
            try:
                oracles.assert_rounded_once(out, *expected)
            except AssertionError as error:
                pytest.fail(f"{plan}: {error}")


def test_parked_tiles_leave_whole_whatever_the_length_of_k(forced, device):
    """Each CTA has several tiles, and writes one while it multiplies the next."""
    for k, spare in ((16, 0), (1168, 0), (144, 3), (1168, 5)):
        n = 110 * forced.tile.channels + (0 if forced.kernel.cutlass else spare)
        with tuning.pinned([forced.index, tuning.ANY, tuning.ANY, 1, 0]):
            forced.case.verify(forced.case.build((3 * forced.tile.tokens + 1, n, k), device))


def test_rows_that_start_anywhere_end_anywhere_in_a_chunk(forced, device):
    """An odd N starts 16 rows at every place in a sector."""
    for past in (8,) if forced.kernel.cutlass else (7, 9, 63, 65, 71, 73):
        arguments = forced.case.build((19, forced.tile.channels + past, 144), device)
        if forced.kernel.cutlass:
            arguments["a_scales"] = arguments["a_scales"].flatten()
        verify_in_layout(forced.case, arguments, "dense", device)


def test_poison_past_ragged_edges_is_neither_read_nor_written(forced, device):
    shapes = [(1, 8, 16), forced.shape, (3, 24, 100)]
    layouts = ["dense", "column_slice", "every_other_row"]
    if not forced.kernel.cutlass:
        shapes += [(5, 21, 100), (forced.shape[0], forced.shape[1] + 1, 131)]
        layouts += ["offset_by_one", "every_other_column"]
    for shape in shapes:
        for layout in layouts:
            # With one block of K and of N, block scales would pass for vectors.
            case = forced.case if shape[2] > 128 else forced.adapted(CORE_GEMMS[forced.a == INT8])
            arguments = case.build(shape, device)
            if forced.kernel.cutlass:  # its vectors are dense
                arguments["a_scales"] = arguments["a_scales"].flatten()
            verify_in_layout(case, arguments, layout, device)


def test_scales_may_lie_either_way_with_padding(forced, device):
    arguments = forced.case.build((*forced.shape[:2], 1300), device)
    scales = arguments["a_scales"]
    for laid_out in (scales.contiguous(), place(scales.t(), "column_slice").t()):
        forced.case.verify(
            arguments | {"a_scales": laid_out, "out": arguments["out"].fill_(torch.nan)}
        )


def test_one_bad_token_spoils_only_its_own_row(forced, device):
    arguments = forced.case.build(forced.shape, device)
    arguments["a_scales"][2] = torch.inf
    if forced.a != INT8:
        arguments["a"][1, 200:201].copy_(torch.tensor([torch.nan]))
    (out,) = forced.case.verify(arguments)
    assert not out[2].isfinite().any()
    assert out[3:].isfinite().all()


def test_long_sums_stay_within_their_bound(forced, device):
    arguments = forced.case.build((3, 16, 65536), device, exact=False)
    for name in "ab":
        if forced.a == INT8:
            arguments[name].fill_(-128)
        else:
            raw(arguments[name]).bitwise_and_(0x7F)
    if forced.a == INT8:
        arguments["azp_adj"].fill_(-128 * 65536)
    forced.case.verify(arguments)


def test_rows_may_start_past_2_to_the_31(forced, device, spare_memory):
    out = BF16 if forced.out == FP32 and not forced.kernel.cutlass else forced.out
    case = dataclasses.replace(forced.case, out=out, bias=out)
    arguments = case.build((3, 16, 256), device)
    for name in ("a", "out"):
        case.verify(arguments | {name: far_apart(arguments[name])})
        torch.cuda.empty_cache()


def test_a_graph_replays_with_new_values(forced, device):
    graphs.verify_replays(forced.case, forced.shape, device)


def test_a_thousand_replays_give_the_same_bits(forced, device):
    """They go round the kernel's schedules, back to back, so that launches overlap."""
    shape = (2 * forced.tile.tokens, 8 * forced.tile.channels, 2048)
    case = dataclasses.replace(forced.case, out=forced.out if forced.kernel.cutlass else FP16)
    arguments = case.build(shape, device, exact=False)
    plans = forced.plans(shape)
    outs = torch.empty(len(plans), *shape[:2], dtype=case.out, device=device)
    verify_a_thousand_replays(case, arguments, plans, outs)


def verify_a_thousand_replays(case, arguments, plans, outs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for plan, out in zip(plans, outs, strict=True):
            with tuning.pinned(plan.pin):
                case.call(**arguments | {"out": out})
    graph.replay()
    first, differs = raw(outs).clone(), torch.zeros_like(outs, dtype=torch.bool)
    for _ in range(1000):
        graph.replay()
        differs |= raw(outs) != first
    assert not differs.any()
