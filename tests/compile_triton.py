"""Compiles the Triton kernels for a GPU that is not there, and prints what came out as JSON.

Usage: python compile_triton.py CAPABILITY. It is a script because Triton either compiles or
interprets, for a whole process.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import qgemm
from qgemm import _backends
from qgemm._backends.triton import products, quantizers, traits


def calls():
    """Calls that between them take every compile-time branch of every kernel."""
    x, bias = torch.ones(256, 256, dtype=torch.bfloat16), torch.ones(256)
    fp8, e5m2, int8 = (x.to(t) for t in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8))
    one, zero, blocks = torch.ones(1), torch.zeros(1, dtype=torch.int32), torch.ones(2, 2)
    ops, scales = torch.ops.qgemm, torch.empty(256, 2)
    return {
        "tokens": lambda: qgemm.linear(x, fp8, bias, bias, activation="relu"),
        "blocks": lambda: qgemm.linear(x, fp8, blocks),
        "zero_points": lambda: qgemm.linear(x[:8], int8, one, activation="gelu", asymmetric=True),
        "static": lambda: qgemm.linear(
            x[:8], int8, one, activation="silu", input_scale=one, input_zero_point=zero
        ),
        "promoted": lambda: qgemm.scaled_mm(
            e5m2, fp8.t(), one, one, activation="gelu_tanh", fast_accum=False
        ),
        "square": lambda: qgemm.quantize(x, "fp8_block", block=(128, 128)),
        "tensor": lambda: qgemm.quantize(x, "fp8_e5m2", axis=None),
        "tiled": lambda: ops.static_scaled_fp8_quant(fp8, x, blocks),
        "bounded": lambda: ops.dynamic_per_token_scaled_fp8_quant(fp8, x, bias, one),
        "ue8m0": lambda: ops.per_token_group_fp8_quant(x, fp8, scales, 128, 0, -448, 448, True),
        "other_m": lambda: [
            qgemm.linear(x[:m], fp8, blocks) for m in (65, 127, 128, 129, 144, 255)
        ],
    }


def summary(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.]+)\s", ptx, re.M))),
    }


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    compiled = []

    def compile_only(kernel, programs, *args, **constants):
        compiled.append(summary(kernel.warmup(*args, grid=(1,), first_program=0, **constants)))

    report = {}
    with (
        mock.patch.object(_backends, "choose", lambda device: ("triton", "")),
        mock.patch.object(
            traits, "of", lambda _: traits.TABLE["ada" if capability >= 89 else "ampere"]
        ),
        mock.patch.object(products, "launch", compile_only),
        mock.patch.object(quantizers, "launch", compile_only),
    ):
        for name, call in calls().items():
            call()
            report[name] = compiled.copy()
            compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
