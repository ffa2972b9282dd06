"""Every Triton kernel, compiled for each GPU under that GPU's traits. No GPU is needed."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.kernels.triton import compile_triton
from tests.kernels.triton.compile_triton import MODULES, TARGETS

pytestmark = [pytest.mark.triton, pytest.mark.ahead_of_time]

# The instruction that multiplies FP8 codes, the one for INT8, and the load of the largest tiles.
INSTRUCTIONS = {
    "sm_80": (r"mma\.sync.*\.f16\.f16", r"mma\.sync.*\.s8\.s8", r"cp\.async\.cg"),
    "sm_89": (r"mma\.sync.*\.e4m3\.e4m3", r"mma\.sync.*\.s8\.s8", r"cp\.async\.cg"),
    "sm_90": (r"wgmma.*\.e4m3\.e4m3", r"wgmma.*\.s8\.s8", r"cp\.async\.bulk\.tensor"),
    "sm_100": (r"tcgen05\.mma.*f8f6f4", r"mma.*[si]8", r"cp\.async\.bulk\.tensor"),
    "sm_120": (r"mma\.sync.*\.e4m3\.e4m3", r"mma\.sync.*\.s8\.s8", r"cp\.async\.bulk\.tensor"),
    "gfx942": (r"v_mfma.*f16", r"v_mfma.*i8", r"\w+_load_dwordx4"),
}
QUANTIZERS = ("dynamic_codes", "static_codes", "tensor_scale")


def compiled(target, module):
    """For each of the module's calls, what `compile_triton.summary` says of its kernels."""
    run = subprocess.run(
        [sys.executable, "-m", compile_triton.__name__, target, module],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)[module]


def matching(kernel, pattern):
    return [name for name in kernel["instructions"] if re.search(pattern, name)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("module", MODULES)
def test_kernels_compile_fit_and_serve_every_m(module, target):
    from qgemm._backends.triton.runtime import traits

    device, calls, seen = traits.TABLE[TARGETS[target][1]], compiled(target, module), set()
    for name, kernels in calls.items():
        assert kernels, f"{name} launches nothing"
        for kernel in kernels:
            where = f"{kernel['name']} in {name}"
            assert kernel["shared"] <= device.shared_memory, where
            # Devices without FP8 or PTX share these kernels, and Ascend is the strictest of them.
            assert device.fp8 or device.ptx or not kernel["unportable"], where
            assert kernel["hash"] in seen or not name.startswith("other_"), f"{where} is new"
            seen.add(kernel["hash"])
    if module == "dense":
        check_dense_instructions(target, calls)


def check_dense_instructions(target, calls):
    fp8, int8, load = INSTRUCTIONS[target]
    for name in ("few_tokens", "few_blocks", "many_tokens", "many_blocks"):
        assert matching(calls[name][-1], fp8), name
    assert matching(calls["static"][-1], int8)
    assert matching(calls["many_tokens"][-1], load)
    for kernel in calls["zero_points"][-2:]:  # a split GEMM, and the kernel that sums it
        assert bool(matching(kernel, r"griddepcontrol")) == (
            target in ("sm_90", "sm_100", "sm_120")
        )
    for kernel in (kernel for kernels in calls.values() for kernel in kernels):
        if kernel["name"] in QUANTIZERS:  # they divide exactly and keep denormals
            assert not matching(kernel, r"\.ftz|\.approx|div\.full")
