"""The functions that `reduce` applies to its result."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import qgemm
from tests.support import oracles
from tests.support.operands import BF16, E4M3, FP32, Draw, is_poisoned, poisoned
from tests.support.reduce_cases import FNUZ, flex_statistics, mx_codes, stored

PLAIN = {
    "gated": lambda tile, offset, limit: tile[:, ::2].clamp(max=limit) * tile[:, 1::2] + offset,
    "shifted": lambda tile, shift, target_dtype: tile + shift * 8 * target_dtype.itemsize,
    "doubled": lambda tile: tile * 2,
    "pooled": lambda tile, run: tile.unflatten(1, (-1, run)).sum(2),
}
ARGUMENTS = {"gated": ("offset", "limit"), "shifted": ("shift",), "doubled": (), "pooled": ("run",)}


def callback(backend_name, name, *args, **changes):
    """The kind of function that a backend takes."""
    jitted = backend_name != "reference"
    specs = {
        "fn": getattr(importlib.import_module("tests.support.reduce_callbacks"), name)
        if jitted
        else PLAIN[name],
        "fn_arg_names": ARGUMENTS[name],
        "fn_arg_do_not_specialize": ARGUMENTS[name][:1],
        "reduction_n": 2 if name == "gated" else 1,
    }
    return qgemm.PostprocessFn(qgemm.FnSpecs(name, **specs | changes), args)


def integers(device, *shape):
    return Draw().integers(-7, 7, *shape).to(device, FP32)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_first_may_halve_the_last_axis_before_mx_scales_are_taken(backend, dim):
    x = integers(backend.device, 3, 5, 140).movedim(0, dim).contiguous()
    first = callback(backend.name, "gated", 100, 7.0)
    unused = callback(backend.name, "shifted", x.new_ones(1))
    results = qgemm.reduce(x, dim, y_has_mx=True, postprocess_fn1=first, postprocess_fn2=unused)
    expected = mx_codes(PLAIN["gated"](x.cpu().sum(dim), 100, 7), E4M3)
    for result, wanted in zip(results, expected, strict=True):
        oracles.assert_same(result, wanted)


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize(("run", "mx"), [(32, True), (64, False), (128, False), (128, True)])
def test_reduction_n_may_be_any_factor_of_128(backend, dim, run, mx):
    x = integers(backend.device, 3, 2, 35 * run).movedim(0, dim).contiguous()
    first = callback(backend.name, "pooled", run, reduction_n=run, fn_arg_do_not_specialize=())
    results = qgemm.reduce(x, dim, y_has_mx=mx, postprocess_fn1=first)
    values = x.cpu().sum(dim).view(2, 35, run).sum(2)
    for result, wanted in zip(results, mx_codes(values, E4M3) if mx else [values], strict=False):
        oracles.assert_same(result, wanted)


@pytest.mark.parametrize("dtype", [BF16, E4M3, FNUZ], ids=str)
def test_flexpoint_lies_between_the_two_and_sees_no_lane_past_the_edge(backend, dtype):
    # Past the edge the first gives 1000, which is more than any true value.
    x = integers(backend.device, 3, 5, 140).abs() + 1
    x[:, :, 1::2] *= -1
    shift, two, actual = (x.new_full((1,), value) for value in (3, 2, 0))
    checksum = x.new_zeros(1, dtype=torch.int32)
    y, _ = qgemm.reduce(
        x,
        0,
        y_dtype=dtype,
        y_flex=qgemm.OutFlexData(None, two, actual, checksum),
        postprocess_fn1=callback(backend.name, "gated", 1000, 7.0),
        postprocess_fn2=callback(backend.name, "shifted", shift),
    )
    values = PLAIN["gated"](x.cpu().sum(0), 1000, 7)
    oracles.assert_same(y, stored(values / 2 + 3 * 8 * dtype.itemsize, dtype))
    for result, wanted in zip((actual, checksum), flex_statistics(values, dtype), strict=True):
        oracles.assert_same(result, wanted)


def test_a_sum_in_parts_calls_it_once(backend):
    x = integers(backend.device, 5000, 2, 16)
    y, _ = qgemm.reduce(x, 0, postprocess_fn1=callback(backend.name, "doubled"))
    oracles.assert_same(y, 2 * x.sum(0))


def test_overwriting_a_saved_y_fails_its_backward_pass(backend):
    x = integers(backend.device, 3, 5, 16)
    y = x[0].clone()
    loss = (torch.ones_like(y, requires_grad=True) * y).sum()
    qgemm.reduce(x, 0, y=y, postprocess_fn1=callback(backend.name, "doubled"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_empty_records_ask_for_nothing(device):
    x, nothing = integers(device, 3, 5, 16), qgemm.PostprocessFn()
    y, _ = qgemm.reduce(
        x, 0, postprocess_fn1=qgemm.PostprocessFn(qgemm.FnSpecs.default()), postprocess_fn2=nothing
    )
    oracles.assert_same(y, x.sum(0))


def test_torch_compile_runs_a_call_with_one_outside_its_graph():
    x, doubled = integers("cpu", 3, 5, 16), callback("reference", "doubled")
    compiled = torch.compile(
        lambda x: qgemm.reduce(x + 1, 0, postprocess_fn1=doubled)[0] + 1, backend="eager"
    )
    oracles.assert_same(compiled(x), 2 * (x + 1).sum(0) + 1)


@pytest.mark.triton
@pytest.mark.parametrize("name", ["postprocess_fn1", "postprocess_fn2"])
def test_the_wrong_kind_of_function_is_refused(backend, name):
    x, y = integers(backend.device, 3, 5, 16), poisoned(5, 16, dtype=FP32, device=backend.device)
    other, wanted = ("triton", "plain") if backend.name == "reference" else ("reference", "@triton")
    with pytest.raises(ValueError, match=f"^{name} holds.*must hold a {wanted}"):
        qgemm.reduce(x, 0, y=y, **{name: callback(other, "doubled")})
    assert is_poisoned(y)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (callback("reference", "gated", 1), "has 1 fn_args"),
        (callback("reference", "gated", 1, 2, reduction_n=3), "reduction_n is 3"),
        (callback("reference", "gated", 1, 2, reduction_n=4), "^x has shape.*reduction_n=4"),
        (callback("reference", "doubled", reduction_n=2), r"returned shape \(5, 18\)"),
        (callback("reference", "doubled", fn_arg_do_not_specialize=("a",)), "has 'a'"),
        (callback("reference", "gated", torch.ones(1, device="meta"), 2), r"\[0\] is on device"),
        (callback("reference", "doubled", fn=lambda tile: None), "returned None"),
        (torch.relu, "^postprocess_fn1 has type.*a qgemm.PostprocessFn"),
        (qgemm.PostprocessFn(torch.relu), "^postprocess_fn1.specs has type.*a qgemm.FnSpecs"),
    ],
)
def test_a_bad_callback_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        qgemm.reduce(integers("cpu", 3, 5, 18), 0, postprocess_fn1=given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "^x is None"),
        ({"scale": 2.0}, "^scale has type float.*a tensor"),
        ({"x_flex": torch.ones(2)}, "^x_flex has type Tensor.*a qgemm.InFlexData"),
        ({"y_flex": qgemm.InFlexData()}, "^y_flex has type InFlexData.*a qgemm.OutFlexData"),
    ],
)
def test_an_argument_of_a_wrong_type_is_named(changes, message):
    good = {"x": integers("cpu", 3, 5, 18), "postprocess_fn1": callback("reference", "doubled")}
    with pytest.raises(ValueError, match=message):
        qgemm.reduce(dim=0, **good | changes)


def test_another_librarys_records_are_taken():
    x = integers("cpu", 3, 5, 16)
    y, _ = qgemm.reduce(x, 0, x_flex=SimpleNamespace(dtype=None, scale=torch.tensor(2.0)))
    oracles.assert_same(y, 2 * x.sum(0))


@pytest.mark.parametrize("mode", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"])
def test_tensors_without_memory_give_the_results_shape(mode):
    first = callback("reference", "gated", 1, 2)
    with mode:
        y, scales = qgemm.reduce(torch.empty(3, 5, 140), 0, y_has_mx=True, postprocess_fn1=first)
    assert (y.shape, y.dtype, scales.shape) == ((5, 70), E4M3, (5, 3))
