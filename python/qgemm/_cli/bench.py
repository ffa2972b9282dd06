"""`qgemm bench`: times qgemm beside torch's 16-bit and FP8 GEMMs."""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import qgemm
from qgemm._backends import choose
from qgemm._cli.console import CommandError, first_line, table
from qgemm._cli.devices import backend_summary, best_device, device_name
from qgemm._cli.timing import Run, Shape, Timings, copies_for, time_runs
from qgemm._core import sparsity
from qgemm._core.formats import SCHEMES, Scheme
from qgemm._core.problems import is_w8a8

# The four linear layers of Llama 3 8B, from one token to a long prompt.
GPU_SHAPES = [
    (m, n, k)
    for n, k in [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    for m in (1, 16, 64, 256, 1024, 4096)
]
CPU_SHAPES = [(m, n, k) for n, k in [(512, 512), (1536, 512)] for m in (1, 16, 128)]

CONTENDERS = ("qgemm.scaled_mm", "qgemm.linear", "torch bf16", "torch fp8")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        from qgemm._cli import plot

        if arguments.plot.suffix.lower() not in plot.SUFFIXES:
            raise CommandError(f"cannot plot to {arguments.plot}: end it in .png, .svg or .pdf")
    for path in filter(None, (arguments.plot, arguments.json)):
        _check_writable(path)

    device = best_device()
    shapes = arguments.shapes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES)
    timings = {
        shape: _time_shape(shape, arguments.format, device)
        for shape in tqdm(dict.fromkeys(shapes), unit="shape", leave=False, disable=None)
    }

    title = f"{arguments.format} on {device_name(device)}"
    method = "CUDA graph replay" if device.type == "cuda" else "the wall clock"
    print(f"{title}\nbackend: {backend_summary(device)}\nmicroseconds a call, by {method}\n")
    print(_table(timings))
    if arguments.json:
        arguments.json.write_text(_json(timings, arguments.format, device))
    if arguments.plot:
        plot.plot_times(timings, arguments.plot, title=title)


def _check_writable(path: Path) -> None:
    existed = path.is_symlink() or path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


@torch.no_grad()
def _time_shape(shape: Shape, format: str, device: torch.device) -> dict[str, float]:
    try:
        runs, copies = contenders(shape, format, device)
        return time_runs(runs, device, copies=copies)
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"cannot run {_label(shape)}: {first_line(error)}") from error


def contenders(shape: Shape, format: str, device: torch.device) -> tuple[dict[str, Run], int]:
    """The ways to multiply one random input by one random weight, and the count of its copies."""
    m, n, k = shape
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    source = nn.Linear(k, n, bias=False, dtype=torch.bfloat16, device=device)
    weight = nn.init.normal_(source.weight.detach(), std=k**-0.5)
    layer = qgemm.nn.Linear.from_float(source, format)
    weight.copy_(layer.weight)  # so that all compute the same GEMM, even where it prunes

    copies = copies_for(layer.state_dict()["weight"])
    layers = [copy.deepcopy(layer) for _ in range(copies)]
    weights = [weight.clone() for _ in range(copies)]
    runs: list[Run | None] = [
        _scaled_mm(x, SCHEMES[format], layers),
        lambda index: layers[index](x),
        lambda index: nn.functional.linear(x, weights[index]),
        _torch_fp8(x, weight, copies),
    ]
    return {name: run for name, run in zip(CONTENDERS, runs, strict=True) if run}, copies


def _scaled_mm(x: Tensor, scheme: Scheme, layers: list[qgemm.nn.Linear]) -> Run | None:
    """The GEMM alone. `scaled_mm` takes only W8A8."""
    if scheme.activation is None or not is_w8a8(scheme.activation, scheme.weight):
        return None
    if scheme.weight.sparse:
        x = nn.functional.pad(x, (0, -x.shape[1] % sparsity.GROUP))
    a, states = qgemm.quantize(x, scheme.activation.name), [each.state_dict() for each in layers]
    codes, b_scales = [state["weight"] for state in states], states[0]["weight_scale"].t()

    def sparse_gemm(index: int) -> Tensor:
        out, meta = x.new_empty(len(x), len(codes[0])), states[index]["weight_meta"]
        torch.ops.qgemm.cutlass_scaled_sparse_mm(
            out, a.data, codes[index], meta, a.scales, b_scales
        )
        return out

    if scheme.weight.sparse:
        return sparse_gemm
    azp = azp_adj = None
    if scheme.asymmetric:
        # The time does not depend on the zero points' values.
        azp = torch.zeros(len(x), dtype=torch.int32, device=x.device)
        azp_adj = codes[0].sum(dim=1, dtype=torch.int32)
    return lambda index: qgemm.scaled_mm(
        a.data, codes[index].t(), a.scales, b_scales, azp_adj=azp_adj, azp=azp
    )


def _torch_fp8(x: Tensor, weight: Tensor, copies: int) -> Run | None:
    """torch's GEMM with row and column scales, or None if it refuses the device or shape."""
    a, b = qgemm.quantize(x, "fp8"), qgemm.quantize(weight, "fp8")
    a_codes = a.data.contiguous()
    b_codes = [b.data.clone(memory_format=torch.contiguous_format).t() for _ in range(copies)]
    b_scales = b.scales.reshape(1, -1)
    options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": True}

    def gemm(index: int) -> Tensor:
        return torch._scaled_mm(a_codes, b_codes[index], a.scales, b_scales, **options)

    try:
        gemm(0)
    except (RuntimeError, ValueError):
        return None
    return gemm


def _label(shape: Shape) -> str:
    return ",".join(map(str, shape))


def _table(timings: Timings) -> str:
    rows = [["M,N,K", *CONTENDERS]]
    for shape, times in timings.items():
        cells = [f"{times[name]:.1f}" if name in times else "-" for name in CONTENDERS]
        rows.append([_label(shape), *cells])
    return table(rows)


def _json(timings: Timings, format: str, device: torch.device) -> str:
    report = {
        "qgemm": qgemm.__version__,
        "torch": torch.__version__,
        "device": device_name(device),
        "backend": choose(device)[0],
        "format": format,
        "results": [
            {"m": m, "n": n, "k": k, "microseconds": times} for (m, n, k), times in timings.items()
        ],
    }
    return json.dumps(report, indent=2) + "\n"
