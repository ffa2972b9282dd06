"""`matmul` and the quantizers that feed it, under views, bad values, graphs and compilers."""

import pytest
import torch

import qgemm
from tests.ops import test_concurrency
from tests.ops.test_compile import opcheck
from tests.support import format_oracles, graphs, oracles
from tests.support.cases import each, shapes
from tests.support.format_cases import (
    BLOCK_GRADIENT,
    DUAL_BLOCK,
    DUAL_HIFLOAT8,
    DUAL_MXFP4,
    MATMULS,
    MXFP4_WEIGHTS,
    MXFP8_GRADIENT,
    QUANTIZERS,
    Matmul,
    Quantizer,
    draw_operand,
)
from tests.support.operands import BF16, FP32, LAYOUTS, Draw, map_tensors, verify_in_layout

CASES = QUANTIZERS + MATMULS
SMALL = (5, 48, 144)


@each(CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each([*CASES, Matmul("mxfp4", "mxfp4", "mxfp4")])
@shapes((3, 21, 31), (33, 21, 101))
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, shape):
    verify_in_layout(case, case.build(shape, backend.device), "column_slice", backend.device)


@each(MATMULS)
def test_inputs_may_have_strides_of_zero(backend, case):
    arguments = case.build(SMALL, backend.device)
    for name in set(arguments) - {"out"}:
        arguments[name] = arguments[name][:1].expand(arguments[name].shape)
    case.verify(arguments)


@each(CASES)
def test_an_axis_of_one_may_have_any_stride(backend, case):
    def restride(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [7 if n == 1 else step for n, step in pairs])

    case.verify(map_tensors(restride, case.build((1, 48, 144), backend.device)))


@pytest.mark.parametrize("format", [None, "mxfp8_e5m2", "mxfp4", "fp8_block"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, format, bad):
    x, b = (
        draw_operand(*side, 144, Draw(), backend.device) for side in (("fp16", 5), ("mxfp4", 48))
    )

    def gemm():
        return qgemm.matmul(qgemm.quantize(x, format) if format else x, b.t())

    clean = gemm()
    x[2, 140] = bad
    result = gemm()
    assert not result[2].isfinite().any()
    oracles.assert_same(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@each([DUAL_MXFP4, DUAL_HIFLOAT8, MXFP4_WEIGHTS, BLOCK_GRADIENT])
def test_strips_join_up(monkeypatch, case):
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 25 * 144)
    case.verify(case.build((70, 60, 144), "cpu"))


@each([DUAL_MXFP4, DUAL_BLOCK, DUAL_HIFLOAT8, MXFP4_WEIGHTS, MXFP8_GRADIENT])
def test_one_graph_serves_every_m(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (131, 200, 301):
        arguments = case.build((m, 48, 144), device)
        with torch.compiler.set_stance("default" if m == 131 else "fail_on_recompile"):
            case.check(arguments, compiled(**arguments))


def test_schemas_and_fake_kernels_match_the_ops(device):
    x = Draw().normal(7, 33, dtype=BF16).to(device)
    for format in ("mxfp4", "hifloat8", "int8"):
        q = qgemm.quantize(x, format)
        opcheck(lambda **given: [qgemm.quantize(**given).data], x=x, format=format)
        opcheck(lambda **given: [qgemm.quantize_dual(**given)[0].data], x=x, format=format)
        opcheck(qgemm.matmul, a=x, b=q.t())
        opcheck(qgemm.matmul, a=q, b=q.t(), out=x.new_ones(7, 7), accumulate=True)


@each([DUAL_MXFP4, MXFP8_GRADIENT])
def test_two_threads_get_the_serial_result(device, case):
    case.verify(case.build(test_concurrency.SMALL, device))  # so that it is compiled
    test_concurrency.verify_on_two_threads(case, device)


@pytest.mark.gpu
@each(CASES)
@shapes(SMALL, (5, 48, 1100))
def test_a_graph_replays_with_new_values(backend, case, shape):
    if backend.name == "reference":  # cuBLAS cannot start up during a capture
        case.verify(case.build(shape, backend.device))
    graphs.verify_replays(case, shape, backend.device)


@pytest.mark.gpu
@each([DUAL_HIFLOAT8, MXFP8_GRADIENT])
def test_two_streams_each_keep_their_own_order(backend, case):
    test_concurrency.test_two_streams_each_keep_their_own_order(backend, case)


@pytest.mark.two_gpus
@each([DUAL_HIFLOAT8, MXFP8_GRADIENT])
def test_tensors_may_be_on_a_card_that_is_not_current(backend, case):
    test_concurrency.test_tensors_may_be_on_a_card_that_is_not_current(backend, case)


@pytest.mark.gpu
def test_offsets_pass_32_bits(device, spare_memory):
    rows, k = 2**19 + 64, 4096
    x = torch.zeros(rows, k, dtype=BF16, device=device)
    x[-64:] = Draw().normal(64, k)
    across, down = qgemm.quantize_dual(x, "mxfp8_e4m3")
    last = [
        qgemm.QuantizedTensor(q.data[-64:], q.scales[-count:], q.format, q.axis, (64, k))
        for q, count in ((across, 64), (down, 2))
    ]
    Quantizer("last", "mxfp8_e4m3", (-1, -2)).check({"x": x[-64:]}, last)
    small = draw_operand("mxfp4", 16, k, Draw(1), device)
    expected = format_oracles.gemm(last[0], small.t())
    oracles.assert_rounded_once(qgemm.matmul(across, small.t(), FP32)[-64:].cpu(), *expected)
    oracles.assert_rounded_once(qgemm.matmul(small, across.t(), FP32)[:, -64:].t().cpu(), *expected)
    # The output, in place of an operand.
    a, b = x[:, :32], draw_operand("mxfp4", k, 32, Draw(2), device).t()
    expected = format_oracles.gemm(a[-64:], b)
    oracles.assert_rounded_once(qgemm.matmul(a, b)[-64:].cpu(), *expected)
