"""Cases, as cases.py describes them, for the 2:4 sparse ops, and an oracle of their layout."""

import itertools
from dataclasses import dataclass

import torch

from tests.support import oracles
from tests.support.cases import OPS, Case, Linear
from tests.support.operands import BF16, E4M3, E5M2, FP16, FP32, INT8, blocks, poisoned, raw

# Every set of at most two places in a group.
PATTERNS = torch.tensor([p for p in itertools.product((False, True), repeat=4) if sum(p) <= 2])


def draw_weight(n, k, dtype, draw):
    mask = PATTERNS[draw.integers(0, len(PATTERNS) - 1, n, k // 4)].flatten(1)
    return (raw(draw.codes(n, k, dtype)) * mask).view(dtype)


def compressed(weight):
    """`bt_nzs` and `bt_meta` by the words of docs/formats.md, on the CPU."""
    (n, k), weight = weight.shape, weight.cpu()
    is_zero = (weight.float() == 0).reshape(n, k // 4, 4)
    places = is_zero.byte().argsort(stable=True)[..., :2].sort().values
    kept = raw(weight).reshape(n, k // 4, 4).gather(2, places).flatten(1).view(weight.dtype)
    mma_tiles, rows = 4 * blocks(k, 256), 16 * blocks(n, 16)
    nibbles = torch.full((rows, 16 * mma_tiles), 4, dtype=torch.uint8)
    nibbles[:n, : k // 4] = places[..., 0] + 4 * places[..., 1]
    low, high = nibbles.view(rows, mma_tiles, 8, 2).transpose(0, 1).unbind(3)
    return kept, (low + 16 * high).clone(memory_format=torch.contiguous_format)


def expanded(kept, meta):
    weight = raw(kept).new_zeros(len(kept), 2 * kept.shape[1])
    row, column = (torch.arange(size, device=kept.device) for size in kept.shape)
    place = meta[column // 32, row[:, None], column % 32 // 4] >> 2 * (column % 4) & 3
    weight[row[:, None], column // 2 * 4 + place] = raw(kept)
    return weight.view(kept.dtype)


@dataclass(frozen=True)
class Sparse(Case):
    a: torch.dtype = E4M3
    b: torch.dtype = E4M3
    a_scales: str = "token"  # or "tensor"
    b_scales: str = "channel"  # or "tensor"
    out: torch.dtype = BF16
    bias: torch.dtype | None = BF16

    tokens = "a"
    writes = ("out",)

    def arguments(self, m, n, k, draw):
        bt_nzs, bt_meta = compressed(draw_weight(n, k, self.b, draw))
        arguments = {
            "out": poisoned(m, n, dtype=self.out),
            "a": draw.codes(m, k, self.a),
            "bt_nzs": bt_nzs,
            "bt_meta": bt_meta,
            "a_scales": draw.scales(m if self.a_scales == "token" else 1, 1),
            "b_scales": draw.scales(1, n if self.b_scales == "channel" else 1),
        }
        return arguments | ({"bias": draw.normal(n, dtype=self.bias)} if self.bias else {})

    def call(self, **arguments):
        OPS.cutlass_scaled_sparse_mm(**arguments)
        return (arguments["out"],)

    def check(self, arguments, results):
        b = expanded(arguments["bt_nzs"], arguments["bt_meta"]).t()
        vectors = (arguments.get(name) for name in ("a_scales", "b_scales", "bias"))
        oracles.assert_rounded_once(results[0], *oracles.gemm(arguments["a"], b, *vectors))


@dataclass(frozen=True)
class SparseLinear(Linear):
    """A sparse layer's op."""

    def arguments(self, m, n, k, draw):
        kept, meta = compressed(draw_weight(n, k, self.weight, draw))
        return super().arguments(m, n, k, draw) | {"weight": kept, "weight_meta": meta}

    def call(self, x, bias=None, **weight):
        return (OPS._sparse_linear(x, **weight, k=2 * weight["weight"].shape[-1], bias=bias),)

    def check(self, arguments, results):
        dense = expanded(arguments["weight"], arguments["weight_meta"])
        super().check(arguments | {"weight": dense}, results)


@dataclass(frozen=True)
class Compression(Case):
    """Of an [M, K] weight."""

    weight: torch.dtype = E4M3

    tokens = "a"
    writes = ()

    def arguments(self, m, n, k, draw):
        return {"a": draw_weight(m, k, self.weight, draw)}

    def call(self, a):
        return OPS.cutlass_sparse_compress(a)

    def check(self, arguments, results):
        for result, expected in zip(results, compressed(arguments["a"]), strict=True):
            oracles.assert_same(result, expected)


SPARSE_FP8 = Sparse("sparse_fp8")
SPARSE_INT8 = Sparse("sparse_int8", INT8, INT8)
SPARSE_BF16 = Sparse("sparse_bf16", BF16, BF16)
SPARSE_LINEARS = [SparseLinear("sparse_linear_fp8"), SparseLinear("sparse_linear_int8", INT8)]
CORE_SPARSE = [SPARSE_FP8, SPARSE_INT8, SPARSE_BF16]
SPARSE = [
    *CORE_SPARSE,
    Sparse("sparse_fp16_tensor", FP16, FP16, "tensor", "tensor", FP16, None),
    Sparse("sparse_int8_fp32", INT8, INT8, "tensor", out=FP32, bias=FP32),
    Sparse("sparse_e5m2_e4m3", E5M2, E4M3, b_scales="tensor", out=FP16, bias=None),
    Sparse("sparse_e4m3_e5m2", E4M3, E5M2),
]
