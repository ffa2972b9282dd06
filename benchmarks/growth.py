"""How time and workspace grow from a usual M to ten times it, and how long a first call takes.

    python benchmarks/growth.py [family ...]

It fails if a figure misses its target.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import qgemm
from contest import peak_bytes
from problems import gaussian
from qgemm import training
from qgemm._cli import timing
from qgemm._core.formats import MX_BLOCK, SQUARE_BLOCK
from suites import experts

Call = Callable[[], Any]

M, FACTOR = 1024, 10
N = K = 4096
EXPERTS, TOPK, INNER = 8, 2, 1024
MOST_GROWTH, MOST_FIRST_SECONDS = 11, 0.2


def scaled_mm(m: int, format: str, block: tuple[int, int] | None = None) -> Call:
    a = qgemm.quantize(gaussian(m, K), format)
    weight = qgemm.quantize(gaussian(N, K), format, block=block).t()
    return lambda: qgemm.scaled_mm(a.data, weight.data, a.scales, weight.scales)


def linear(m: int) -> Call:
    x, weight = gaussian(m, K), qgemm.quantize(gaussian(N, K), "fp8")
    return lambda: qgemm.linear(x, weight.data, weight.scales)


def quantize(m: int, function: Callable[[Tensor, str], Any], format: str) -> Call:
    x = gaussian(m, K)
    return lambda: function(x, format)


def sparse(m: int) -> Call:
    a = qgemm.quantize(gaussian(m, K), "fp8")
    weight = qgemm.quantize(qgemm.sparse.prune(gaussian(N, K)), "fp8")
    operands = a.data, *qgemm.sparse.compress(weight.data), a.scales, weight.scales
    out = gaussian(m, N)

    def call() -> Tensor:
        torch.ops.qgemm.cutlass_scaled_sparse_mm(out, *operands)
        return out[:0]  # the call allocates no result

    return call


def mx_matmul(m: int) -> Call:
    x, weight = gaussian(m, K), mx_weights(N, K)
    quantized = qgemm.QuantizedTensor(*weight, "mxfp4", -1, torch.Size((N, K))).t()
    return lambda: qgemm.matmul(x, quantized)


def mx_weights(*shape: int) -> tuple[Tensor, Tensor]:
    """MXFP4 codes and scales. They are drawn, since their quantizer takes seconds to compile."""
    *rows, k = shape
    codes = gaussian(*rows, k // 8, dtype=torch.float32).view(torch.uint8)
    return codes, codes.new_full((*rows, k // MX_BLOCK), 120)


def group_ends(m: int) -> Tensor:
    return experts.choices(m, EXPERTS, 1, False).flatten().bincount(minlength=EXPERTS).cumsum(0)


def grouped(m: int) -> Call:
    a, ends = qgemm.quantize(gaussian(m, K), "fp8"), group_ends(m)
    stack = experts.stack("fp8", EXPERTS, 2 * INNER, K)
    operands = a.data, stack.codes.mT, a.scales, stack.scales.mT
    return lambda: qgemm.grouped_mm(*operands, offsets=ends)


def moe(m: int, format: str) -> Call:
    def weights(n: int, k: int) -> tuple[Tensor, Tensor]:
        if format == "mxfp4":
            return mx_weights(EXPERTS, n, k)
        return experts.stack(format, EXPERTS, n, k)[1:3]

    x, (w13, w13_scales), (w2, w2_scales) = gaussian(m, K), weights(2 * INNER, K), weights(K, INNER)
    routing = gaussian(m, TOPK).float().softmax(1), experts.choices(m, EXPERTS, TOPK, False)
    return lambda: qgemm.fused_moe(x, w13, w2, w13_scales, w2_scales, *routing)


def addmm(m: int) -> Call:
    operands = gaussian(N), gaussian(m, K), gaussian(N, K).t()
    return lambda: qgemm.addmm(*operands)


def reduce(m: int) -> Call:
    x, weights = gaussian(m, EXPERTS, K), gaussian(m, EXPERTS, 1, dtype=torch.float32)
    return lambda: qgemm.reduce(x, 1, scale=weights)[0]


def gradient(m: int) -> Call:
    """Quantizing both sides along their tokens, then each expert's weight gradient."""
    x, dy, ends = gaussian(m, K), gaussian(m, INNER), group_ends(m)
    recipe = training.Recipe("fp8_block")

    def call() -> Tensor | None:
        b, a = (training.GroupedTensor(each, ends, recipe, group_list_type=0) for each in (x, dy))
        return training.general_grouped_gemm(
            b, a, ends, layout="NT", group_type=2, group_list_type=0
        )

    return call


FAMILIES: dict[str, Callable[[int], Call]] = {
    "fp8": lambda m: scaled_mm(m, "fp8"),
    "int8": lambda m: scaled_mm(m, "int8"),
    "block": lambda m: scaled_mm(m, "fp8_block", SQUARE_BLOCK),
    "linear": linear,
    "quantize": lambda m: quantize(m, qgemm.quantize, "fp8"),
    "quantize_dual": lambda m: quantize(m, qgemm.quantize_dual, "mxfp8_e4m3"),
    "sparse": sparse,
    "mx_matmul": mx_matmul,
    "grouped": grouped,
    "moe": lambda m: moe(m, "fp8"),
    "mx_moe": lambda m: moe(m, "mxfp4"),
    "addmm": addmm,
    "reduce": reduce,
    "gradient": gradient,
}


def result_bytes(result: Any) -> int:
    if isinstance(result, qgemm.QuantizedTensor):
        return result.data.nbytes + result.scales.nbytes
    return sum(map(result_bytes, result)) if isinstance(result, tuple) else result.nbytes


def measure(family: str, m: int) -> tuple[float, int]:
    """Microseconds, and the most bytes that the call holds beside its result.

    The calls go round copies of the problem, or only the smaller one would stay in L2.
    """
    tokens = gaussian(m, K)
    calls = [FAMILIES[family](m) for _ in range(timing.copies_for(tokens))]

    def run(copy: int) -> Any:
        return calls[copy]()

    time = timing.time_runs({family: run}, tokens.device, copies=len(calls))[family]
    return time, peak_bytes(run) - result_bytes(run(0))


def first_call_seconds() -> float:
    """Of this process's first qgemm op. CUDA has started, and has made the operands."""
    a, weight = (gaussian(rows, K).to(torch.float8_e4m3fn) for rows in (16, N))
    scale = gaussian(1, dtype=torch.float32)

    def call() -> Tensor:
        return qgemm.scaled_mm(a, weight.t(), scale, scale)

    seconds = timing.wall_microseconds(call, a.device) / 1e6
    (explained,) = qgemm.explain(call).calls
    print(f"The first {explained.backend} call took {seconds:.3f} s.")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("families", nargs="*", metavar="family", help=", ".join(FAMILIES))
    families = parser.parse_args().families or list(FAMILIES)
    if unknown := set(families) - set(FAMILIES):
        parser.error(f"{', '.join(unknown)} is no family. They are {', '.join(FAMILIES)}.")

    missed = ["the first call"] if first_call_seconds() >= MOST_FIRST_SECONDS else []
    print(f"From M = {M} to {FACTOR * M}:")
    print(f"{'':14}{'microseconds':>20}{'ratio':>7}{'workspace, MiB':>20}{'ratio':>7}")
    for family in families:
        (time, space), (long_time, large_space) = (measure(family, m) for m in (M, FACTOR * M))
        ratios = long_time / time, large_space / max(space, 1)
        print(
            f"{family:14}{time:10.1f}{long_time:10.1f}{ratios[0]:7.2f}"
            f"{space / 2**20:10.2f}{large_space / 2**20:10.2f}"
            + (f"{ratios[1]:7.2f}" if large_space else f"{'-':>7}"),
            flush=True,
        )
        missed += [family] if max(ratios) > MOST_GROWTH else []
    print(f"Missed: {', '.join(missed)}." if missed else "Every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
