"""Every sparse kernel in the catalogue, and every schedule of it, forced in turn."""

import dataclasses

import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._backends import tuning
from tests.kernels.hopper.test_dense import CATALOGUE, _plan, verify_a_thousand_replays
from tests.ops.test_memory import verify_in_layout
from tests.ops.test_shapes import far_apart
from tests.support import graphs
from tests.support.cases import OPS, each
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, INT8, map_tensors, place, raw
from tests.support.sparse_cases import CORE_SPARSE, SPARSE, Sparse, expanded

pytestmark = pytest.mark.hopper

KERNELS = [index for index, kernel in enumerate(CATALOGUE) if kernel.tile.sparse] or [0]
CODES = {"e4m3": E4M3, "int8": INT8, "fp16": FP16, "bf16": BF16}
NATIVE = [case for case in SPARSE if E5M2 not in (case.a, case.b)]


class Forced:
    """One kernel, and a call that it serves."""

    def __init__(self, index):
        self.index, self.kernel = index, CATALOGUE[index]
        self.tokens, self.channels = self.kernel.tile.tokens, self.kernel.tile.channels
        code = CODES[self.kernel.operands.name]
        self.case = Sparse("every epilogue input", code, code)
        # Ragged on every axis, over more than one tile.
        self.shape = (self.tokens + 3, self.channels + 136, 416)

    def plans(self, shape):
        problem = _plan.Problem(*shape, self.kernel.operands, sparse=True)
        device = _plan.Device(tuning.device_clusters())
        return _plan.candidates(problem, device, _plan.Pin(self.index))


@pytest.fixture(params=KERNELS, ids="kernel{:03}".format)
def forced(request):
    with tuning.pinned([request.param]):
        yield Forced(request.param)


def test_the_forced_kernel_is_the_one_that_runs(forced, device):
    (call,) = qgemm.explain(forced.case.verify, forced.case.build(forced.shape, device)).calls
    assert call.backend == "hopper"
    assert call.kernels[0].startswith(f"sparse_gemm #{forced.index}: ")


def test_every_epilogue_and_output_type(forced, device):
    for out, bias, scales in ((BF16, None, "tensor"), (FP16, FP16, "token"), (FP32, BF16, "token")):
        case = dataclasses.replace(forced.case, out=out, bias=bias, a_scales=scales)
        case.verify(case.build(forced.shape, device, exact=False))


def test_every_schedule_gives_the_exact_result(forced, device):
    """The first shape is one wave with a long K, and the second several waves with a short one."""
    tokens, channels = forced.tokens, forced.channels
    for shape in ((2 * tokens + 5, 2 * channels + 8, 2336), (4 * tokens + 4, 60 * channels, 288)):
        arguments = forced.case.build(shape, device)
        (first,) = forced.case.verify(arguments)
        plans = forced.plans(shape)
        assert plans
        for plan in plans:
            with tuning.pinned(plan.pin):
                (out,) = forced.case.call(**arguments | {"out": torch.full_like(first, torch.nan)})
            assert torch.equal(out, first), str(plan)


def test_parked_tiles_leave_whole_whatever_the_length_of_k(forced, device):
    """Each CTA has several tiles, and writes one while it multiplies the next."""
    for k, spare in ((4, 0), (288, 3), (1184, 0)):
        shape = (7 * forced.tokens + 1, 20 * forced.channels + spare, k)
        with tuning.pinned([forced.index, tuning.ANY, tuning.ANY, 1, 0]):
            forced.case.verify(forced.case.build(shape, device))


def test_poison_past_ragged_edges_is_neither_read_nor_written(forced, device):
    for shape in ((1, 1, 4), (5, 21, 100), forced.shape):
        for layout in ("dense", "column_slice", "every_other_row", "offset_by_one"):
            verify_in_layout(forced.case, forced.case.build(shape, device), layout, device)


@pytest.mark.parametrize(
    "index", [i for i in KERNELS if not CATALOGUE or CATALOGUE[i].operands.name == "int8"]
)
def test_int8_has_the_bits_of_the_dense_kernel(index, device):
    forced = Forced(index)
    given = forced.case.build((*forced.shape[:2], 2340), device, exact=False)
    with tuning.pinned([index]):
        (out,) = forced.case.call(**given)
    dense, b = torch.empty_like(out), expanded(given["bt_nzs"], given["bt_meta"]).t()
    OPS.cutlass_scaled_mm(dense, given["a"], b, given["a_scales"], given["b_scales"], given["bias"])
    assert torch.equal(raw(out), raw(dense))


def test_a_graph_replays_with_new_values(forced, device):
    graphs.verify_replays(forced.case, forced.shape, device)


def test_a_thousand_replays_give_the_same_bits(forced, device):
    """They go round the kernel's schedules, back to back, so that launches overlap."""
    shape = (2 * forced.tokens, 4 * forced.channels, 2048)
    case = dataclasses.replace(forced.case, out=FP16)
    plans = forced.plans(shape)
    outs = torch.empty(len(plans), *shape[:2], dtype=case.out, device=device)
    verify_a_thousand_replays(case, case.build(shape, device, exact=False), plans, outs)


@each(CORE_SPARSE)
def test_rows_may_start_past_2_to_the_31(case, device, spare_memory):
    arguments = case.build((3, 3, 256), device)
    for name in ("a", "bt_nzs", "out"):
        case.verify(arguments | {name: far_apart(arguments[name])})
        torch.cuda.empty_cache()


@each(NATIVE)
def test_a_canonical_call_runs_no_python(case, device, monkeypatch):
    monkeypatch.setattr(_backends, "select", lambda *_: pytest.fail("the call reached Python"))
    case.verify(case.build((20, 272, 416), device))


@each(SPARSE)
def test_views_get_a_native_kernel_unless_they_hold_e5m2(case, device):
    arguments = case.build((20, 272, 400), device)
    views = map_tensors(lambda tensor: place(tensor, "transposed"), arguments)
    (call,) = qgemm.explain(case.verify, views).calls
    assert (call.backend == "hopper") == (case in NATIVE)
