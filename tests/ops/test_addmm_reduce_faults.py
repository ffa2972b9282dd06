"""The faults that libraries like this one are known for, tried on `addmm` and `reduce`."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import qgemm
from tests import ROOT
from tests.ops import test_compile, test_concurrency, test_errors, test_memory, test_shapes
from tests.support import graphs, oracles
from tests.support.addmm_cases import ADDMM, ADDMM_FLOAT32
from tests.support.cases import OPS, each, shapes
from tests.support.operands import BF16, FP32, LAYOUTS, map_tensors, verify_in_layout
from tests.support.reduce_cases import COMBINE, REDUCE_FLEX, REDUCE_MX, Reduce

EVERY = [ADDMM, ADDMM_FLOAT32, COMBINE, REDUCE_MX, REDUCE_FLEX]
WRITERS = [ADDMM, COMBINE]
SMALL = (5, 48, 24)


@each(WRITERS)
@shapes((1, 3420, 8), (3, 13653, 3), (5, 16, 100), (24, 24, 24))
def test_awkward_and_look_alike_sizes(backend, case, shape):
    case.verify(case.build(shape, backend.device))


@each(EVERY)
@shapes((0, 48, 24), (5, 0, 24), (5, 48, 0))
def test_empty_axes_give_an_empty_result_the_bias_or_zeros(backend, case, shape):
    (call,) = qgemm.explain(case.verify, case.build(shape, backend.device)).calls
    assert bool(call.kernels) == (shape[2] == 0)


@each(WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result_and_touch_nothing_else(backend, case, layout):
    verify_in_layout(case, case.build(SMALL, backend.device), layout, backend.device)


@each(EVERY)
@pytest.mark.parametrize("layout", ["column_slice", "transposed"])
def test_poison_past_ragged_edges_is_neither_read_nor_written(backend, case, layout):
    verify_in_layout(case, case.build((3, 37, 21), backend.device), layout, backend.device)


def test_descriptors_read_no_poison_past_a_ragged_k(backend):
    verify_in_layout(
        ADDMM, ADDMM.build((3, 40, 21), backend.device), "column_slice", backend.device
    )


@each(WRITERS)
def test_inputs_may_have_strides_of_zero(backend, case):
    arguments = case.build(SMALL, backend.device)
    for name in set(arguments) - set(case.writes):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    case.verify(arguments)


@each(WRITERS)
@pytest.mark.parametrize("stride", [0, 7])
def test_an_axis_of_one_may_have_any_stride(backend, case, stride):
    def restride(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [stride if n == 1 else step for n, step in pairs])

    case.verify(map_tensors(restride, case.build((1, *SMALL[1:]), backend.device)))


@each([*WRITERS, REDUCE_MX])
def test_rows_may_start_past_2_to_the_31(backend, case, spare_memory):
    arguments = case.build((3, 48, 3 if case is REDUCE_MX else 24), backend.device)
    large = (case.tokens, *case.writes)
    case.verify(arguments | {name: test_shapes.far_apart(arguments[name]) for name in large})


def test_terms_of_a_gemm_may_start_past_2_to_the_31(backend, spare_memory):
    arguments = ADDMM.build((5, 48, 3), backend.device)
    ADDMM.verify(arguments | {"mat2": test_shapes.far_apart(arguments["mat2"].contiguous())})


@pytest.mark.gpu
@each([ADDMM, Reduce("reduce", 1)])
def test_the_last_of_2_to_the_31_results_are_as_right_as_the_first(device, case, spare_memory):
    small = case.build((384, 4096, 8 if case is ADDMM else 1), device)
    tokens, (out,) = small[case.tokens], case.writes
    tall = {case.tokens: torch.cat([tokens] * 1366), out: small[out].new_empty(384 * 1366, 4096)}
    (result,) = case.call(**small | tall)
    case.check(small, [result[:384]])
    case.check(small, [result[-384:]])


@each([ADDMM, ADDMM_FLOAT32, COMBINE])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_token_spoils_only_its_own_row(backend, case, bad):
    arguments = case.build(SMALL, backend.device)
    (clean,) = case.call(**map_tensors(torch.clone, arguments))
    arguments[case.tokens][2] = bad
    (result,) = case.call(**arguments)
    assert not result[2].isfinite().any()
    oracles.assert_same(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize(("first", "second"), [(1e-30, 1e30), (1e30, -1e-30), (0.0, -3.0)])
def test_scales_may_be_negative_zero_tiny_or_huge(backend, first, second):
    gemm = dataclasses.replace(ADDMM, alpha=first, beta=second)
    gemm.verify(gemm.build(SMALL, backend.device))
    x = Reduce("x").build(SMALL, backend.device)["x"].abs()
    scale, x_scale = (torch.tensor(value, device=backend.device) for value in (first, second))
    y, _ = qgemm.reduce(x, 1, scale=scale, x_flex=qgemm.InFlexData(scale=x_scale), y_dtype=FP32)
    exact = x.double().sum(1) * scale.double() * x_scale.double()
    oracles.assert_rounded_once(y, exact, (2 + SMALL[2]) * oracles.ROUNDOFF * exact.abs())


@each([ADDMM, Reduce("reduce", 2, BF16, FP32)])
def test_a_long_sum_of_positive_values_is_kept_in_float32(backend, case):
    case.verify(map_tensors(torch.abs, case.build((2, 8, 65536), backend.device)))


@each(WRITERS)
def test_an_output_that_overlaps_is_refused(backend, case):
    test_memory.test_an_output_that_overlaps_itself_is_refused(backend, case, 16)
    arguments, (out,) = case.build(SMALL, backend.device), case.writes
    for name in set(arguments) - {out}:
        buffer = torch.zeros(2**14, dtype=torch.uint8, device=backend.device)
        shared = {
            key: buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            for key, tensor in arguments.items()
            if key in (out, name)
        }
        with pytest.raises(ValueError, match=f"^{out} overlaps {name}"):
            case.call(**arguments | shared)
        assert not buffer.any()


@each([*WRITERS, REDUCE_MX])
def test_an_argument_of_a_wrong_dtype_or_device_is_named(backend, case):
    arguments = case.build(SMALL, backend.device)
    for name, tensor in arguments.items():
        wrong = torch.zeros_like(tensor, dtype=torch.complex64)
        test_errors.assert_refused(case, arguments, {name: wrong}, f"^{name} has dtype")
        # New results follow x, so they may be named in its place.
        named = rf"\b{name} is\b" if case.writes or name != "x" else " is on device "
        test_errors.assert_refused(case, arguments, {name: tensor.to("meta")}, named)
    case.verify(arguments)


@each(EVERY)
def test_inference_tensors_are_taken(backend, case):
    with torch.inference_mode():
        case.verify(case.build(SMALL, backend.device))


def test_a_sum_of_tensors_that_require_grad_fails_in_backward(backend):
    arguments = COMBINE.build(SMALL, backend.device)
    arguments["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="reduce"):
        COMBINE.verify(arguments)[0].sum().backward()


@each(EVERY)
def test_one_graph_serves_every_m_but_1(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 16, 33, 1):
        arguments = case.build((m, *SMALL[1:]), device)
        with torch.compiler.set_stance("default" if m in (5, 1) else "fail_on_recompile"):
            case.check(arguments, compiled(**arguments))


def test_the_ops_compile_with_their_gradients_and_statistics(device):
    def both(bias, mat1, mat2, x, actual_scale):
        return OPS.addmm(bias, mat1, mat2, beta=2), OPS.reduce(x, 0, actual_scale=actual_scale)[0]

    def results(function):
        inputs = [each.requires_grad_() for each in ADDMM_FLOAT32.build(SMALL, device).values()]
        actual_scale = torch.zeros(1, device=device)
        gemm, total = function(*inputs, COMBINE.build(SMALL, device)["x"].half(), actual_scale)
        return gemm, total, actual_scale, *torch.autograd.grad(gemm.sum(), inputs)

    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(both, fullgraph=True, backend=compiler)
    assert all(map(torch.equal, results(compiled), results(both)))


def test_inductor_calls_addmm(device):
    torch.compiler.reset()
    arguments = ADDMM_FLOAT32.build(SMALL, device)
    ADDMM_FLOAT32.check(arguments, torch.compile(ADDMM_FLOAT32.call, fullgraph=True)(**arguments))


@each([*WRITERS, ADDMM_FLOAT32])
def test_schemas_and_fake_kernels_match_the_ops(device, case):
    arguments = case.build(SMALL, device)
    if not case.writes:
        arguments = map_tensors(torch.Tensor.requires_grad_, arguments)
    test_compile.opcheck(case.call, **arguments)


@each(EVERY)
def test_two_threads_get_the_serial_result(device, case):
    case.verify(case.build(test_concurrency.SMALL, device))  # the compiler is not what is tested
    test_concurrency.verify_on_two_threads(case, device)


@pytest.mark.gpu
@each(EVERY)
def test_graphs_replay_and_streams_keep_their_order(backend, case):
    test_concurrency.test_two_streams_each_keep_their_own_order(backend, case)
    graphs.verify_replays(case, test_concurrency.SMALL, backend.device)


@pytest.mark.gpu
@pytest.mark.triton
def test_the_very_first_call_can_be_captured():
    script = (
        "from tests.support import graphs, addmm_cases as a, reduce_cases as s\n"
        "for case in (a.ADDMM, a.ADDMM_FLOAT32, s.REDUCE_FLEX):\n"
        f"    graphs.verify_replays(case, {test_concurrency.SMALL}, 'cuda')"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.two_gpus
@each(EVERY)
def test_tensors_may_be_on_a_card_that_is_not_current(backend, case):
    case.verify(case.build(SMALL, "cuda:1"))
    assert torch.cuda.current_device() == 0
