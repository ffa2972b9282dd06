"""Runs each test that takes `backend` on every backend that this machine has."""

import contextlib
import fcntl
import importlib.util
import os
from typing import NamedTuple

import numpy as np
import pytest
import torch

import qgemm
from qgemm import _backends
from qgemm._backends import native

pytest.register_assert_rewrite("tests.support")

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
LARGE_TESTS_AT_ONCE = 4  # each holds up to 18 GB, and most a third of that


class Backend(NamedTuple):
    name: str
    device: torch.device


def pytest_addoption(parser):
    parser.addoption(
        "--traits",
        metavar="ROW",
        help="run the Triton backend as on another device: a row of the table in traits.py",
    )
    parser.addoption(
        "--calls", type=int, default=8000, help="how many calls the tests of leaks make in all"
    )


def pytest_configure(config):
    if HAS_TRITON and not HAS_GPU:
        from tests.kernels.triton import interpreter

        interpreter.enable()
        config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.*")
    if row := config.getoption("--traits"):
        from qgemm._backends.triton.runtime import traits

        if row not in traits.TABLE:
            raise pytest.UsageError(f"--traits is {row}. It must be one of {list(traits.TABLE)}.")
        own = traits.of(DEVICE)
        given = traits.TABLE[row]._replace(processors=own.processors)
        given = given._replace(descriptors=given.descriptors and own.descriptors)
        given = given._replace(fp8_casts=given.fp8_casts and own.fp8_casts)
        traits.of = lambda device: given
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    """Deselect what the machine cannot run, so that a skip always means that something is wrong."""
    available = {
        "gpu": HAS_GPU,
        "two_gpus": torch.cuda.device_count() > 1,
        # A library that was built but does not load must fail its tests, not hide them.
        "hopper": native.is_hopper(DEVICE) and native._LIBRARY.exists(),
        "planner": native._LIBRARY.exists(),
        "triton": HAS_TRITON,
        "vllm": importlib.util.find_spec("vllm") is not None,
        "format_peers": all(map(importlib.util.find_spec, ("torchao", "en_dtypes"))),
        "hub": os.environ.get("HF_HUB_OFFLINE") != "1",
    }
    kept, dropped = [], []
    for item in items:
        runs = all(available.get(mark.name, True) for mark in item.iter_markers())
        (kept if runs else dropped).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


@pytest.fixture
def device():
    """The best device, for tests of what lies above the backends."""
    return DEVICE


@pytest.fixture
def spare_memory(tmp_path_factory):
    """Waits for a turn to hold gigabytes of a card that other test processes share."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    with contextlib.ExitStack() as stack:
        if worker:
            turn = int(worker.removeprefix("gw")) % LARGE_TESTS_AT_ONCE
            path = tmp_path_factory.getbasetemp().parent / f"memory{turn}.lock"
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(
    params=[
        "reference",
        pytest.param("triton", marks=pytest.mark.triton),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def backend(request):
    """Puts one backend in force. Hopper is not forced, so its calls take the route users' do."""
    name = request.param
    route = contextlib.nullcontext() if name == "hopper" else qgemm.backend(name)
    # Triton's interpreter computes in numpy, which warns of each NaN and overflow.
    with route, np.errstate(all="ignore"):
        chosen, reason = _backends.choose(DEVICE)
        assert chosen == name, reason
        yield Backend(name, DEVICE)
