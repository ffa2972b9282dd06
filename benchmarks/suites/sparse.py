"""GEMMs with 2:4 weights, beside qgemm's dense kernel on the same weights, or cuSPARSELt."""

import functools

import torch
from torch import Tensor

import qgemm
from contest import Contest
from problems import gaussian, least_microseconds
from qgemm._cli import timing


def contest(format: str, peer: str, m: int, n: int, k: int) -> Contest:
    a = qgemm.quantize(gaussian(m, k), format)
    weight = qgemm.quantize(qgemm.sparse.prune(gaussian(n, k)), format)
    scales = (a.scales, weight.scales.t())
    kept, meta = qgemm.sparse.compress(weight.data)
    copies = range(timing.copies_for(kept))
    compressed = [(kept.clone(), meta.clone()) for _ in copies]
    out = kept.new_empty(m, n, dtype=torch.bfloat16)

    def sparse(copy: int) -> Tensor:
        torch.ops.qgemm.cutlass_scaled_sparse_mm(out, a.data, *compressed[copy], *scales)
        return out

    def dense(copy: int) -> Tensor:
        torch.ops.qgemm.cutlass_scaled_mm(out, a.data, weights[copy].t(), *scales)
        return out

    floor = least_microseconds(m * n * k, m * k + kept.nbytes + meta.nbytes + out.nbytes)
    expected = a.dequantize() @ weight.dequantize().t()
    result = Contest(f"{m}x{n}x{k}", floor, {"qgemm": sparse}, expected, len(copies), out=out)
    if peer == "dense":
        weights = [weight.data.clone() for _ in copies]
        result.runs["qgemm dense"] = dense
    else:
        add_cusparselt(result, a.data, weight.data, scales[0] * scales[1])
    return result


def add_cusparselt(contest: Contest, a: Tensor, weight: Tensor, scales: Tensor) -> None:
    """It has no scale for each token, so it is timed without any, and may write either layout."""
    packed = torch._cslt_compress(weight)
    copies = [packed.clone() for _ in range(contest.copies)]

    @functools.cache
    def tuned(transposed: bool) -> tuple[int, ...]:
        """The algorithm and the split of K that its own search finds."""
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        return tuple(search(packed, a.t(), None, None, torch.bfloat16, transposed)[:3])

    def run(transposed: bool, copy: int) -> Tensor:
        result = torch._cslt_sparse_mm(
            copies[copy], a.t(), None, None, torch.bfloat16, transposed, *tuned(transposed)
        )
        return result if transposed else result.t()

    for name, transposed in {"cuSPARSELt": True, "cuSPARSELt N x M": False}.items():
        contest.runs[name] = functools.partial(run, transposed)
        contest.decoders[name] = scales.mul
