"""`foreach_scaled_mm`, and its part of what the other modules here ask of every GEMM."""

import random

import pytest
import torch

import qgemm
from tests.ops import test_compile
from tests.support import graphs, oracles
from tests.support.cases import Gemm, each, shapes
from tests.support.foreach_cases import FOREACH, FOREACH_FP8, NEW_FOREACH, Foreach
from tests.support.operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    LAYOUTS,
    is_poisoned,
    map_tensors,
    poisoned,
    verify_in_layout,
)

SMALL = (5, 144, 272)


def lists(device="cpu", case=FOREACH_FP8):
    return case.lists(case.build(SMALL, device))


@pytest.mark.parametrize("seed", range(3))
def test_problems_of_any_sizes_and_kinds_share_a_call(backend, seed):
    pick = random.Random(seed).choice

    def gemm():
        codes = pick([(E4M3, E4M3), (E4M3, E4M3), (INT8, INT8), (E5M2, E4M3)])
        scales = pick(["token", "tensor", *["block"][: INT8 not in codes]])
        floats = pick([BF16, FP16, FP32]), pick([None, BF16, FP32])
        return Gemm("", *codes, scales, pick(["channel", "tensor"]), *floats)

    def shape():
        return pick([0, 1, 5, 67]), pick([1, 16, 33, 144]), pick([0, 100, 272, 272])

    case = Foreach("", gemm(), tuple((gemm(), shape()) for _ in range(5)), allocates=seed == 1)
    case.verify(case.build(shape(), backend.device, seed))


@each(FOREACH)
@shapes((0, 32, 256), (5, 0, 256), (5, 32, 0), (1, 1, 1), (144, 144, 32), (1, 3420, 100))
def test_empty_ragged_and_look_alike_sizes_are_multiplied(backend, case, shape):
    case.verify(case.build(shape, backend.device))


def test_nothing_to_do_launches_nothing(backend):
    assert qgemm.foreach_scaled_mm([], [], [], []) == []
    assert qgemm.foreach_scaled_mm((), (), None, None, out=()) == []
    case = Foreach("", Gemm(""), ((Gemm(""), (5, 0, 16)),))
    (call,) = qgemm.explain(case.call, **case.build((0, 16, 16), backend.device)).calls
    assert (call.op, call.kernels) == ("foreach_scaled_mm", [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_the_contiguous_result(backend, layout):
    verify_in_layout(FOREACH_FP8, FOREACH_FP8.build(SMALL, backend.device), layout, backend.device)


@pytest.mark.parametrize("stride", [0, 7])
def test_vectors_may_repeat_and_an_axis_of_one_may_have_any_stride(backend, stride):
    def restride(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [stride if n == 1 else step for n, step in pairs])

    arguments = map_tensors(restride, FOREACH_FP8.build((1, 144, 272), backend.device))
    for name in ("b_scales", "bias"):
        arguments[name] = arguments[name].flatten()[0].expand(arguments[name].shape)
    FOREACH_FP8.verify(arguments)


def test_leading_axes_and_absent_scales_are_as_in_scaled_mm(backend):
    given = Gemm("", INT8, INT8).build((6, 16, 48), backend.device)
    a, b, scales = given["a"], given["b"], given["a_scales"]
    nested, unscaled = qgemm.foreach_scaled_mm(
        (a.view(2, 3, 48), a), (b, b), (scales.view(2, 3, 1), None), None, FP32
    )
    sums = (a.cpu().int() @ b.cpu().int()).float()
    assert torch.equal(unscaled.cpu(), sums)
    assert torch.equal(nested.cpu(), (sums * scales.cpu()).view(2, 3, 16))
    (integers,) = qgemm.foreach_scaled_mm([a], [b], None, None, torch.int32)
    assert torch.equal(integers.cpu(), sums.int())


def test_a_bad_token_spoils_only_its_own_row_of_its_own_problem(backend):
    clean = FOREACH_FP8.call(**FOREACH_FP8.build(SMALL, backend.device))
    arguments = FOREACH_FP8.build(SMALL, backend.device)
    arguments["a"][2, 200:201].copy_(torch.tensor([torch.nan]))
    results = FOREACH_FP8.call(**arguments)
    clean[0][2] = torch.nan
    for result, expected in zip(results, clean, strict=True):
        oracles.assert_same(result, expected)


def test_long_sums_keep_their_precision(backend):
    k, device = 65536, backend.device
    halves = torch.full((16, k), 1.5, device=device).to(E4M3)
    lowest = torch.full((16, k), -128, dtype=INT8, device=device)
    a, b = [halves[:1], lowest[:1]], [halves.t(), lowest.t()]
    floats, integers = qgemm.foreach_scaled_mm(a, b, None, None, FP32)
    assert (floats / (2.25 * k) - 1).abs().max() < 0.02
    assert (integers == 2**30).all()


def test_results_may_be_column_slices_of_one_buffer(backend):
    case = Foreach("", Gemm(""), ((Gemm("", bias=BF16), (5, 21, 100)),))
    arguments = case.build(SMALL, backend.device)
    buffer = poisoned(5, 144 + 21, dtype=BF16, device=backend.device)
    case.verify(arguments | {"out": buffer[:, :144], "out1": buffer[:, 144:]})
    with pytest.raises(ValueError, match=r"^out\[1\] overlaps out\[0\]"):
        case.call(**arguments | {"out": buffer[:, :144], "out1": buffer[:, 143:-1]})


def test_a_result_that_overlaps_any_problems_input_or_itself_is_refused():
    given = lists()
    given["biases"][0] = given["out"][1].new_empty(200).fill_(1)[:144]
    given["out"][1] = given["biases"][0][81:].view(3, 21)
    with pytest.raises(ValueError, match=r"^out\[1\] overlaps biases\[0\]"):
        qgemm.foreach_scaled_mm(**given)
    given["out"][1] = torch.empty(21, dtype=FP16).expand(3, 21)
    with pytest.raises(ValueError, match=r"^out\[1\] overlaps itself"):
        qgemm.foreach_scaled_mm(**given)
    assert is_poisoned(given["out"][0])


def second(change):
    return lambda given: [given[0], change(given[1]), *given[2:]]


WRONG = [
    ("a", lambda given: given[0], r"a has type Tensor\. It must be a list"),
    ("b", lambda given: None, r"b is None\. It must be a list"),
    ("b", lambda given: given[:2], r"b has length 2\. It must have length 3, as a has"),
    ("biases", lambda given: [], r"biases has length 0"),
    ("out", lambda given: given * 2, r"out has length 6"),
    ("a", second(lambda _: None), r"a\[1\] is None\. It must be a tensor\."),
    ("a_scales", second(lambda _: 1.0), r"a_scales\[1\] has type float\. .* a tensor or None"),
    ("a", second(lambda t: t.float()), r"a\[1\] has dtype torch\.float32"),
    ("b", second(lambda t: t[1:]), r"b\[1\] has shape \(99, 21\)"),
    ("b_scales", second(lambda t: t.expand(3, 5)), r"b_scales\[1\] has shape \(3, 5\)"),
    ("biases", second(lambda t: t[1:]), r"biases\[1\] has shape \(20,\)"),
    ("out", second(lambda t: t[1:]), r"out\[1\] has shape \(2, 21\)"),
    ("out", second(lambda t: t.long()), r"out\[1\] has dtype torch\.int64"),
    ("b_scales", second(lambda t: t.to("meta")), r"b_scales\[1\] is on device meta"),
]


@pytest.mark.parametrize(("name", "change", "message"), WRONG, ids=range(len(WRONG)))
def test_a_wrong_argument_is_named_before_anything_is_written(device, name, change, message):
    given = lists(device)
    with pytest.raises(ValueError, match=f"^{message}"):
        qgemm.foreach_scaled_mm(**given | {name: change(given[name])})
    assert is_poisoned(given["out"][0])


def test_a_wrong_out_dtype_and_too_long_an_int8_sum_are_refused():
    with pytest.raises(ValueError, match=r"^out_dtype is torch\.int64"):
        qgemm.foreach_scaled_mm(**lists(case=NEW_FOREACH) | {"out_dtype": torch.int64})
    codes = torch.zeros(1, 131072, dtype=INT8)
    with pytest.raises(ValueError, match=r"^a\[0\] has K = 131072"):
        qgemm.foreach_scaled_mm([codes], [codes.t()], None, None)


@each(FOREACH)
def test_one_graph_serves_every_m_but_1(device, case):
    torch.compiler.reset()
    test_compile.test_one_graph_serves_every_m_but_1(device, case)


def test_a_tracked_bias_lets_a_compiled_call_run_and_refuses_its_gradient(device):
    torch.compiler.reset()
    case, arguments = NEW_FOREACH, NEW_FOREACH.build(SMALL, device)
    bias = arguments["bias1"].clone().requires_grad_()
    compiled = torch.compile(case.call, fullgraph=True, backend="aot_eager")
    results = compiled(**arguments | {"bias1": bias})
    case.check(arguments, [result.detach() for result in results])
    with pytest.raises(NotImplementedError, match=r"has no gradient for biases\[1\]"):
        results[1].sum().backward()


@pytest.mark.parametrize("allocates", [False, True])
def test_schema_and_fake_kernel_match_the_op(device, allocates):
    integers = Gemm("", INT8, INT8)
    case = Foreach("", integers, ((Gemm("", INT8, INT8, bias=BF16), (3, 21, 100)),), allocates)
    test_compile.opcheck(case.call, **case.build(SMALL, device))


@pytest.mark.gpu
@each(FOREACH)
def test_a_graph_replays_with_new_values(backend, case):
    case.verify(case.build(SMALL, backend.device))
    graphs.verify_replays(case, SMALL, backend.device)
