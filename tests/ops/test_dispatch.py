"""Which backend serves a call, how a user forces and inspects that, and what importing costs."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._backends import dispatch, native
from qgemm._core.problems import Gemm, Kernel
from qgemm._ops import library
from tests.support.cases import BY_NAME, CORE, OPS, each

SHAPE = (7, 144, 272)
CARD = torch.device("cuda", 0)


@each(CORE)
def test_explain_names_the_backend_and_its_kernels(backend, case):
    arguments = case.build(SHAPE, backend.device)
    explanation = qgemm.explain(case.verify, arguments)
    (call,) = explanation.calls
    assert call.backend == backend.name
    assert call.kernels
    assert all(part in str(explanation) for part in (call.op, call.reason, *call.kernels))


def test_explain_stops_recording_when_the_function_raises():
    with pytest.raises(ZeroDivisionError):
        qgemm.explain(lambda: 1 / 0)
    assert not qgemm._core.trace.active()
    assert str(qgemm.explain(lambda: None)) == "no qgemm op ran"


def test_forcing_nests_and_diverts_the_native_ops_only_meanwhile(monkeypatch):
    diverted = []
    monkeypatch.setattr(native, "divert", diverted.append)
    with qgemm.backend("reference"):
        with pytest.raises(KeyError), qgemm.backend("hopper"):
            raise KeyError
        qgemm.explain(lambda: None)
        assert _backends.choose(CARD) == ("reference", "qgemm.backend forces it")
        assert all(diverted)
    assert diverted[-1] is False
    assert _backends.choose(torch.device("cpu")) == ("reference", "the tensors are on the CPU")


@pytest.mark.parametrize("names", [("reference", "hopper"), ("hopper", "hopper")], ids="-".join)
def test_blocks_that_overlap_in_two_threads_leave_nothing_forced(monkeypatch, request, names):
    monkeypatch.setattr(dispatch, "obstacle", lambda name, device: None)
    request.addfinalizer(dispatch._insisting.cache_clear)
    entered, released, seen = threading.Event(), threading.Event(), []

    def second():
        with qgemm.backend(names[1]):
            entered.set()
            released.wait(10)
            seen.append(_backends.choose(CARD)[0])

    thread = threading.Thread(target=second)
    with qgemm.backend(names[0]):
        thread.start()
        assert entered.wait(10)
        seen.append(_backends.choose(CARD)[0])
    seen.append(_backends.choose(CARD)[0])  # the other thread's block holds for the process
    released.set()
    thread.join()
    assert seen == [names[0], names[1], names[1]]
    assert _backends.choose(torch.device("cpu")) == ("reference", "the tensors are on the CPU")
    assert not dispatch._diversions


def test_a_kernel_that_does_not_support_a_problem_hands_it_on_and_says_why(monkeypatch):
    refusing = Kernel(lambda problem: 1 / 0, lambda problem: "it is too small")
    first = dispatch.Dispatcher("triton", "it comes first", torch.device("cpu"))
    first._kernels = {Gemm: refusing}
    monkeypatch.setattr(dispatch, "_default", lambda device: first)
    case = BY_NAME["fp8"]
    (call,) = qgemm.explain(case.verify, case.build(SHAPE, "cpu")).calls
    assert (call.backend, call.reason) == ("reference", "it is too small")


def test_a_device_without_kernels_gets_the_reference_backend():
    assert _backends.choose(torch.device("mps"))[0] == "reference"


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match=r"'cublas'.*'reference'"), qgemm.backend("cublas"):
        pass


@pytest.mark.parametrize("name", ["hopper", "cutlass"])
def test_a_forced_backend_says_why_it_cannot_serve_a_device(name):
    with qgemm.backend(name), pytest.raises(RuntimeError, match="cpu is not a Hopper card"):
        qgemm.quantize(torch.ones(2, 2), "fp8")


@pytest.mark.parametrize(
    ("is_hopper", "no_native", "no_triton", "expected", "warnings_given"),
    [
        (True, None, None, "hopper", 0),
        (True, "the driver is too old", None, "triton", 1),
        (False, "it is no Hopper card", None, "triton", 0),
        (False, "it is no Hopper card", "Triton is absent", "reference", 0),
    ],
)
def test_a_card_gets_its_best_backend_and_one_warning_if_that_is_missing(
    monkeypatch, request, is_hopper, no_native, no_triton, expected, warnings_given
):
    monkeypatch.setattr(native, "is_hopper", lambda device: is_hopper)
    monkeypatch.setattr(native, "obstacle", lambda device: no_native)
    monkeypatch.setattr(dispatch, "_triton_obstacle", lambda device: no_triton)
    dispatch._default.cache_clear()
    request.addfinalizer(dispatch._default.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (name, reason), _ = _backends.choose(CARD), _backends.choose(CARD)
    assert name == expected
    assert all(cause in reason for cause in (no_native, no_triton) if cause)
    assert [no_native in str(warning.message) for warning in caught] == [True] * warnings_given


def test_a_declined_call_returns_its_error_as_text_and_keeps_it_to_raise():
    case, declined = BY_NAME["fp8"], OPS._declined_cutlass_scaled_mm
    arguments = case.build(SHAPE, "cpu")
    assert declined(**arguments) == ""
    case.check(arguments, [arguments["out"]])
    assert "bias has shape" in declined(**arguments | {"bias": torch.ones(3)})
    with pytest.raises(ValueError, match=r"^bias has shape"):
        library.raise_declined()


def test_importing_starts_neither_triton_nor_the_compiler_nor_cuda():
    script = (
        "import sys, torch; before = set(sys.modules); import qgemm;"
        "print({'triton', 'torch._dynamo', 'transformers'} & (set(sys.modules) - before),"
        " torch.cuda.is_initialized())"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout == "set() False\n", output.stderr
