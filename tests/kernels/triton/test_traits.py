"""The Triton backend under each device's traits, and which traits a device gets."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import qgemm
from tests import ROOT
from tests.support.cases import each
from tests.support.every_op import BY_TRAITS, EVERY_OP, SMALL
from tests.support.mixed_cases import MixedInputLinear
from tests.support.operands import E4M3, E5M2, raw

pytestmark = pytest.mark.triton

# The other rows differ from one of these only in their grid limit and their count of processors.
DISTINCT_ROWS = ["ampere", "ada", "hopper", "blackwell", "blackwell_rtx", "amd", "musa", "ascend"]


@pytest.fixture
def traits():
    return importlib.import_module("qgemm._backends.triton.runtime.traits")


@pytest.fixture
def pretend(monkeypatch, traits, device):
    """Forces Triton, with a row's traits, and fails any launch that such a device would refuse."""
    from qgemm._backends.triton.gemm.dense_kernel import dense_gemm

    own, run = traits.of(device), type(dense_gemm).run

    def pretend(row, **changes):
        # With few processors, small problems take large tiles too.
        given = traits.TABLE[row]._replace(processors=4, **changes)
        given = given._replace(
            fp8=given.fp8 and own.fp8,
            fp8_casts=given.fp8_casts and own.fp8_casts,
            descriptors=given.descriptors and own.descriptors,
            dependent_launch=given.dependent_launch and own.dependent_launch,
            shared_memory=min(given.shared_memory, own.shared_memory),
        )

        def checked(kernel, *args, grid, **constants):
            assert 0 < grid[0] <= given.grid_limit
            for argument in args:
                described = hasattr(argument, "block_shape")
                dtype = getattr(argument.base if described else argument, "dtype", None)
                assert given.descriptors or not described
                assert given.fp8 or dtype not in (E4M3, E5M2)
            return run(kernel, *args, grid=grid, **constants)

        monkeypatch.setattr(traits, "of", lambda device: given)
        monkeypatch.setattr(type(dense_gemm), "run", checked)

    with qgemm.backend("triton"), np.errstate(all="ignore"):
        yield pretend


@each(BY_TRAITS)
@pytest.mark.parametrize("row", DISTINCT_ROWS)
def test_ops_work_with_what_each_device_has(pretend, device, row, case):
    pretend(row)
    case.verify(case.build((70, 208, 144), device))


@each(EVERY_OP)
def test_a_grid_past_the_limit_takes_several_launches(pretend, device, case):
    pretend("ascend", grid_limit=1)
    case.verify(case.build(SMALL, device))


@each(["fp8", "e5m2", "block"])
def test_devices_without_fp8_decode_every_code(pretend, device, case):
    pretend("ampere")
    every_code = case.build((256, 16, 16), device)
    raw(every_code["a"]).zero_()[:, 0] = torch.arange(256, device=device)
    case.verify(every_code)
    (call,) = qgemm.explain(case.verify, case.build(SMALL, device, exact=False)).calls
    assert ":decoded" in call.kernels[0]


@each([MixedInputLinear(kind, kind) for kind in ("int4", "uint4", "uint4_32", "nvfp4", "mxfp4")])
@pytest.mark.parametrize("row", ["ampere", "amd", "ascend"])
@pytest.mark.parametrize("m", [5, 70])
def test_devices_without_fp8_decode_nibbles(pretend, device, case, row, m):
    pretend(row)
    case.verify(case.build((m, 80, 656), device))


def test_the_distinct_rows_stand_for_all(traits):
    kinds = {name: row._replace(grid_limit=0, processors=0) for name, row in traits.TABLE.items()}
    assert {kinds[name] for name in DISTINCT_ROWS} == set(kinds.values())


@pytest.mark.parametrize(
    ("hip", "capability", "row"),
    [
        (None, (8, 0), "ampere"),
        (None, (8, 6), "ampere"),
        (None, (8, 9), "ada"),
        (None, (9, 0), "hopper"),
        (None, (10, 3), "blackwell"),
        (None, (12, 0), "blackwell_rtx"),
        ("6.4", (9, 0), "amd"),
        ("6.4", (9, 4), "amd"),
    ],
)
def test_a_card_gets_its_familys_row(monkeypatch, traits, hip, capability, row):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert traits.row(torch.device("cuda", 0)) == row


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("name", "row"), [("musa", "musa"), ("npu", "ascend")])
def test_every_op_on_a_private_device_reaches_triton(name, row, order):
    run = subprocess.run(
        [sys.executable, "-m", f"{__package__}.private_device", name, order],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["row"] == row
    assert {(backend, launched) for _, backend, launched in report["routes"]} == {("triton", True)}
    registered = "\n".join(torch._C._dispatch_get_all_op_names())
    names = re.findall(r"^qgemm::_?(\w+?)(?:_out|_add)?$", registered, re.M)
    # These launch nothing, or report under the name of the public op that they serve.
    unnamed = "declined|support|compress|raise|gemm|scheme_|prepacked_|quantized_|mlp"
    unnamed += "|masked_|sparse_linear|quantize_gate"
    ops = {name for name in names if not re.search(unnamed, name)}
    assert {op for op, _, _ in report["routes"]} == ops
