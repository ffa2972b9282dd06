"""What only the Triton backend has: its compiled form, and its path for cards without FP8."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qgemm
from cases import each
from operands import raw

pytestmark = pytest.mark.triton

SHARED_MEMORY = 99 * 1024  # bytes that a block may have on sm_86 and sm_89


@pytest.mark.parametrize(("capability", "instruction"), [(80, ".f16.f16"), (90, "wgmma.mma_async")])
def test_kernels_compile_fit_and_serve_every_m(capability, instruction):
    script = Path(__file__).with_name("compile_triton.py")
    run = subprocess.run(
        [sys.executable, script, f"sm_{capability}", "dense"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)["dense"]
    assert {kernel["hash"] for kernel in report["other_m"]} == {k["hash"] for k in report["blocks"]}
    assert any(instruction in name for name in report["tokens"][-1]["instructions"])
    for kernel in (kernel for kernels in report.values() for kernel in kernels):
        assert kernel["shared"] <= SHARED_MEMORY
        if kernel["name"] != "product":
            # Quantizers divide exactly and keep denormals.
            inexact = (".ftz", ".approx", "div.full")
            assert [
                name for name in kernel["instructions"] if any(x in name for x in inexact)
            ] == []


@each(["fp8", "e4m3_e5m2", "block"])
def test_cards_without_fp8_decode_every_code(monkeypatch, device, case):
    from qgemm._backends.triton import traits

    monkeypatch.setattr(traits, "of", lambda device: traits.TABLE["ampere"])
    every_code = case.build((256, 16, 16), device)
    raw(every_code["a"]).zero_()[:, 0] = torch.arange(256, device=device)
    with qgemm.backend("triton"):
        case.verify(every_code)
        (call,) = qgemm.explain(case.verify, case.build((70, 144, 272), device, exact=False)).calls
    assert "decoding=True" in call.kernels[0]
