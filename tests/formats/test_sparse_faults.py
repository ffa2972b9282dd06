"""The sparse ops under views, bad values, bad arguments, graphs and compilers."""

import pytest
import torch

import qgemm
from tests.ops import test_compile, test_concurrency, test_memory
from tests.support import graphs, oracles
from tests.support.cases import OPS, each, shapes
from tests.support.operands import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT8,
    LAYOUTS,
    Draw,
    is_poisoned,
    verify_in_layout,
)
from tests.support.sparse_cases import (
    CORE_SPARSE,
    SPARSE_BF16,
    SPARSE_FP8,
    SPARSE_INT8,
    compressed,
    draw_weight,
    expanded,
)

SMALL = (5, 48, 96)
BYTES = torch.uint8


@each([SPARSE_FP8, SPARSE_BF16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each(CORE_SPARSE)
@pytest.mark.parametrize("layout", ["dense", "column_slice"])
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, layout):
    verify_in_layout(case, case.build((3, 21, 100), backend.device), layout, backend.device)


@pytest.mark.parametrize("stride", [0, 7])
def test_an_axis_of_one_may_have_any_stride(backend, stride):
    test_memory.test_an_axis_of_one_may_have_any_stride(backend, SPARSE_FP8, stride)


def test_inputs_may_require_grad_or_be_inference_tensors(backend):
    test_memory.test_inputs_may_require_grad(backend, SPARSE_BF16)
    test_memory.test_inference_tensors_are_taken(backend, SPARSE_BF16)


@each([SPARSE_FP8, SPARSE_BF16])
def test_one_bad_token_spoils_only_its_own_row(backend, case):
    arguments = case.build(SMALL, backend.device)
    clean = case.verify(arguments)[0].clone()
    arguments["a"][2, 40:44] = torch.nan  # a whole group, since a GEMM may skip pruned places
    (result,) = case.call(**arguments)
    assert result[2].isnan().all()
    oracles.assert_same(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@each([SPARSE_FP8, SPARSE_BF16])
def test_a_nan_in_a_pruned_place_gives_nan_or_the_sum_of_the_kept_terms(backend, case):
    arguments = case.build(SMALL, backend.device)
    clean = case.verify(arguments)[0][2].clone()
    is_kept = expanded(arguments["bt_nzs"], arguments["bt_meta"])[:, 41].float() != 0
    arguments["a"][2, 41] = torch.nan
    row = case.call(**arguments)[0][2]
    assert row[is_kept].isnan().all()
    assert (row.isnan() | (row == clean)).all()


def test_an_output_that_overlaps_anything_is_refused(backend):
    test_memory.test_an_output_that_overlaps_another_argument_is_refused(backend, SPARSE_FP8)
    test_memory.test_an_output_that_overlaps_itself_is_refused(backend, SPARSE_FP8, 16)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "cause"),
    [
        ("a", (5, 96), FP32, "a has dtype torch.float32"),
        ("a", (5, 48), E4M3, r"a has shape \(5, 48\).*\(M, 96\)"),
        ("a", (1, 5, 96), E4M3, r"a has shape \(1, 5, 96\)"),
        ("bt_nzs", (48, 48), INT8, "bt_nzs has dtype torch.int8.*same kind"),
        ("bt_nzs", (48, 47), E4M3, "bt_nzs has shape.*multiple of 4"),
        ("bt_meta", (4, 48, 8), INT8, "bt_meta has dtype torch.int8"),
        ("bt_meta", (48, 12), BYTES, r"bt_meta has shape \(48, 12\).*\(4, 48, 8\)"),
        ("a_scales", (5, 2), FP32, r"a_scales has shape \(5, 2\).*\(5, 1\)"),
        ("a_scales", (5, 1), INT8, "a_scales has dtype torch.int8"),
        ("b_scales", (5,), FP32, r"b_scales has shape \(5,\).*\(1, 48\)"),
        ("bias", (5,), BF16, r"bias has shape \(5,\)"),
        ("out", (48, 5), BF16, r"out has shape \(48, 5\).*\(5, 48\)"),
        ("out", (5, 48), INT8, "out has dtype torch.int8"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(device, name, shape, dtype, cause):
    arguments = SPARSE_FP8.build(SMALL, device)
    with pytest.raises(ValueError, match=cause):
        SPARSE_FP8.call(**arguments | {name: torch.zeros(shape, dtype=dtype, device=device)})
    assert is_poisoned(arguments["out"])
    SPARSE_FP8.verify(arguments)


def test_operands_of_two_widths_or_on_two_devices_are_refused(device):
    arguments = SPARSE_BF16.build(SMALL, device)
    with pytest.raises(ValueError, match=r"bt_nzs has dtype torch\.bfloat16.*torch\.float16"):
        SPARSE_BF16.call(**arguments | {"a": arguments["a"].to(FP16)})
    elsewhere = arguments["bt_meta"].to("meta")
    with pytest.raises(ValueError, match="bt_meta is on device meta"):
        SPARSE_BF16.call(**arguments | {"bt_meta": elsewhere})
    with pytest.raises(ValueError, match="bt_meta is on device meta"):
        qgemm.sparse.decompress(arguments["bt_nzs"], elsewhere)


@pytest.mark.parametrize("nibble", [n for n in range(16) if n % 4 >= n // 4])
def test_positions_that_do_not_ascend_are_named(device, nibble):
    arguments = SPARSE_FP8.build(SMALL, "cpu")
    layer = qgemm.nn.Linear(96, 48, format="fp8_sparse", device=device)
    meta, cause = arguments["bt_meta"], f"meta has the nibble {nibble:#x} for group 19 of row 7"
    meta[1, 7, 1] = nibble << 4 | 4
    with pytest.raises(ValueError, match=cause):
        SPARSE_FP8.call(**arguments)
    assert is_poisoned(arguments["out"])
    with pytest.raises(ValueError, match=cause):
        qgemm.sparse.decompress(arguments["bt_nzs"], meta)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(layer.state_dict() | {"weight_meta": meta.to(device)})


def test_an_int8_sum_that_could_overflow_is_refused(device):
    a = torch.zeros(1, 2**17, dtype=INT8, device=device)
    out, one = a.new_zeros(1, 1).float(), a.new_ones(1).float()
    with pytest.raises(ValueError, match=r"a has K = 131072.*131071"):
        OPS.cutlass_scaled_sparse_mm(out, a, *OPS.cutlass_sparse_compress(a), one, one)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "cause"),
    [
        (OPS.cutlass_sparse_compress, (4, 6), INT8, "a has shape.*multiple of 4"),
        (OPS.cutlass_sparse_compress, (4, 8), FP32, "a has dtype torch.float32"),
        (qgemm.sparse.compress, (2, 4, 8), INT8, r"weight has shape \(2, 4, 8\)"),
        (qgemm.sparse.prune, (4, 6), BF16, "weight has shape.*multiple of 4"),
        (qgemm.sparse.prune, (), BF16, r"weight has shape \(\)"),
        (qgemm.sparse.prune, (4, 8), torch.bool, "weight has dtype torch.bool"),
    ],
)
def test_a_bad_weight_is_named(function, shape, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        function(torch.zeros(shape, dtype=dtype))


@pytest.mark.parametrize("function", [qgemm.sparse.prune, qgemm.sparse.compress])
def test_a_quantized_tensor_in_place_of_its_codes_is_named(function):
    with pytest.raises(ValueError, match=r"^weight has type QuantizedTensor\. It must be a tensor"):
        function(qgemm.quantize(torch.zeros(4, 8), "fp8"))


def test_one_graph_serves_every_m_but_1(device):
    torch.compiler.reset()
    test_compile.test_one_graph_serves_every_m_but_1(device, SPARSE_FP8)


def test_schemas_and_fake_kernels_match_the_ops(device):
    test_compile.opcheck(SPARSE_INT8.call, **SPARSE_INT8.build(SMALL, device))
    test_compile.opcheck(OPS.cutlass_sparse_compress, a=draw_weight(5, 12, INT8, Draw()).to(device))


def test_two_threads_get_the_serial_result(device):
    SPARSE_FP8.verify(SPARSE_FP8.build(test_concurrency.SMALL, device))  # so that it is compiled
    test_concurrency.verify_on_two_threads(SPARSE_FP8, device)


@pytest.mark.gpu
@each([SPARSE_FP8, SPARSE_INT8])
@shapes(SMALL, (5, 21, 2052))
def test_a_graph_replays_with_new_values(backend, case, shape):
    if backend.name == "reference":  # cuBLAS cannot start up during a capture
        case.verify(case.build(shape, backend.device))
    graphs.verify_replays(case, shape, backend.device)


@pytest.mark.gpu
def test_a_graph_compresses_and_multiplies_a_new_weight(device):
    arguments = SPARSE_INT8.build(SMALL, device)
    first, second = (draw_weight(*SMALL[1:], INT8, Draw(seed)).to(device) for seed in (1, 2))
    graph, names = torch.cuda.CUDAGraph(), ("bt_nzs", "bt_meta")
    with torch.cuda.graph(graph):
        parts = dict(zip(names, OPS.cutlass_sparse_compress(first), strict=True))
        results = SPARSE_INT8.call(**arguments | parts)
    first.copy_(second)
    graph.replay()
    expected = {name: p.to(device) for name, p in zip(names, compressed(second), strict=True)}
    SPARSE_INT8.check(arguments | expected, results)


@pytest.mark.gpu
def test_two_streams_each_keep_their_own_order(backend):
    test_concurrency.test_two_streams_each_keep_their_own_order(backend, SPARSE_FP8)


@pytest.mark.two_gpus
def test_tensors_may_be_on_a_card_that_is_not_current(backend):
    test_concurrency.test_tensors_may_be_on_a_card_that_is_not_current(backend, SPARSE_FP8)
