"""Cases, as cases.py describes them, for the grouped GEMMs and the MoE layer."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch

import qgemm
from tests.support import expert_oracles, oracles
from tests.support.cases import OPS, Case
from tests.support.operands import BF16, E4M3, FP32, INT8, blocks, is_poisoned, poisoned

INT32, INT64 = torch.int32, torch.int64

# The reference backend reads sizes on the host, and refuses the wrong ones that kernels clamp.
on_kernels = pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("triton", "hopper")],
    indirect=True,
)
# For layouts that take the native kernels down a path of their own, but not Triton's.
without_triton = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("hopper", marks=pytest.mark.hopper)], indirect=True
)


def first_everywhere(cases, count=1):
    """Like `cases.each`, but all after the first `count` need a GPU: the interpreter is slow."""
    marks = [()] * count + [pytest.mark.gpu] * len(cases)
    pairs = zip(cases, marks, strict=False)
    return pytest.mark.parametrize(
        "case", [pytest.param(case, marks=mark, id=case.name) for case, mark in pairs]
    )


@dataclass(frozen=True)
class Grouped(Case):
    a: torch.dtype = E4M3
    b: torch.dtype = E4M3
    scales: str | None = "channel"  # or "tensor" or "block"
    out: torch.dtype = BF16
    bias: torch.dtype | None = BF16
    index: torch.dtype = INT32
    sizes: tuple[int, ...] | None = None  # by default four, drawn: one empty, and a row in none

    tokens = "a"
    writes = ("out",)

    def arguments(self, m, n, k, draw):
        if self.sizes is None:
            first, second = sorted(draw.integers(0, m - (m > 1), 2).tolist())
            ends = [first, first, second, m - (m > 1)]
        else:
            ends = list(itertools.accumulate(self.sizes))
        count = len(ends)
        arguments = {
            "out": poisoned(m, n, dtype=self.out),
            "a": draw.codes(m, k, self.a),
            "b": draw.codes(count * n, k, self.b).view(count, n, k).mT,
            "offsets": torch.tensor(ends, dtype=self.index),
        }
        if self.scales == "block":
            arguments["a_scales"] = draw.scales(m, blocks(k))
            arguments["b_scales"] = draw.scales(count, blocks(n), blocks(k)).mT
        elif self.scales:
            shapes = ((1,), (count,)) if self.scales == "tensor" else ((m, 1), (count, n))
            arguments["a_scales"], arguments["b_scales"] = (draw.scales(*each) for each in shapes)
        if self.bias:
            arguments["bias"] = draw.normal(count, n, dtype=self.bias)
        return arguments

    def call(self, **arguments):
        return (qgemm.grouped_mm(**arguments),)

    def check(self, arguments, results):
        spans = itertools.pairwise([0, *arguments["offsets"].tolist()])
        operands = map(arguments.get, ("a", "b", "a_scales", "b_scales", "bias"))
        expected = expert_oracles.grouped(*operands, spans, self.scales == "block")
        oracles.assert_rounded_once(results[0], *expected)

    def with_sizes(self, sizes):
        return replace(self, sizes=tuple(sizes))


@dataclass(frozen=True)
class Masked(Case):
    """Each group has room for M rows. Those past its count must keep their poison."""

    a: torch.dtype = E4M3
    b: torch.dtype = E4M3
    scales: str | None = "channel"
    out: torch.dtype = BF16
    bias: torch.dtype | None = BF16
    index: torch.dtype = INT32
    sizes: tuple[int, ...] | None = None  # by default four: drawn, empty, full and drawn
    writes: tuple[str, ...] = ("out",)

    tokens = "a"
    with_sizes = Grouped.with_sizes

    def arguments(self, m, n, k, draw):
        first, last = draw.integers(min(m, 1), m, 2).tolist()
        counts = (first, 0, m, last) if self.sizes is None else self.sizes
        count = len(counts)
        full = Grouped("", self.a, self.b, self.scales, self.out, self.bias, sizes=(m,) * count)
        arguments = full.arguments(count * m, n, k, draw)
        for name in ("out", "a", "a_scales")[: 2 if self.scales in (None, "tensor") else 3]:
            arguments[name] = arguments[name].unflatten(0, (count, m))
        del arguments["offsets"]
        if not self.writes:
            del arguments["out"]
        return arguments | {"counts": torch.tensor(counts, dtype=self.index)}

    def call(self, **arguments):
        return (qgemm.grouped_mm(**arguments, out_dtype=self.out),)

    def check(self, arguments, results):
        (result,), counts = results, arguments["counts"]
        a, b, a_scales, *rest = map(arguments.get, ("a", "b", "a_scales", "b_scales", "bias"))
        count, m, _ = a.shape
        assert (result.dtype, result.shape) == (self.out, (count, m, b.shape[2]))
        if a_scales is not None and a_scales.dim() == 3:
            a_scales = a_scales.flatten(0, 1)
        spans = [(group * m, group * m + size) for group, size in enumerate(counts.tolist())]
        by_block = self.scales == "block"
        value, error = expert_oracles.grouped(a.flatten(0, 1), b, a_scales, *rest, spans, by_block)
        covered = torch.arange(m, device=a.device) < counts[:, None]
        rows = covered.flatten()
        oracles.assert_rounded_once(result[covered], value[rows], error[rows])
        assert not self.writes or is_poisoned(result[~covered])


@dataclass(frozen=True)
class Problems(Grouped):
    """`cutlass_moe_mm`, as vLLM calls it. Rows in no group must keep their poison."""

    bias: None = None
    index: torch.dtype = INT64

    tokens = "a_tensors"
    writes = ("out_tensors",)

    def arguments(self, m, n, k, draw):
        given = super().arguments(m, n, k, draw)
        ends, count = given["offsets"], len(given["offsets"])
        sizes = ends.diff(prepend=ends.new_zeros(1))
        columns = [sizes, torch.full_like(sizes, n)][:: -1 if m <= 64 else 1]
        return {
            "out_tensors": given["out"],
            "a_tensors": given["a"],
            "b_tensors": given["b"],
            "a_scales": given["a_scales"],
            "b_scales": given["b_scales"],
            "expert_offsets": ends - sizes,
            "problem_sizes": torch.stack([*columns, torch.full_like(sizes, k)], 1).int(),
            "a_strides": torch.full((count,), k),
            "b_strides": torch.full((count,), k),
            "c_strides": torch.full((count,), n),
        }

    def call(self, **arguments):
        OPS.cutlass_moe_mm(**arguments)
        return (arguments["out_tensors"],)

    def expected(self, arguments):
        """The oracle's value and error, and which rows are in a group."""
        a, b, starts = arguments["a_tensors"], arguments["b_tensors"], arguments["expert_offsets"]
        ends = starts + arguments["problem_sizes"][:, :2].sum(1) - b.shape[2]
        spans = list(zip(starts.tolist(), ends.tolist(), strict=True))
        covered = torch.zeros(len(a), dtype=torch.bool, device=a.device)
        for start, end in spans:
            covered[start:end] = True
        scales = arguments["a_scales"], arguments["b_scales"]
        return *expert_oracles.grouped(a, b, *scales, None, spans), covered

    def check(self, arguments, results):
        value, error, covered = self.expected(arguments)
        oracles.assert_rounded_once(results[0][covered], value[covered], error[covered])
        assert is_poisoned(results[0][~covered])


@dataclass(frozen=True)
class Layer(Case):
    """`fused_moe`. Its shape is (T, I, H).

    A bound on the effect of quantizing is tight only if few errors add up in each result. So the
    weights are sparse, in other places in each row, and `x` has nothing to lose.
    """

    weight: torch.dtype = E4M3
    scales: str | None = "channel"  # or "tensor" or "block"
    x: torch.dtype = BF16
    bias: bool = True
    activation: str = "silu"
    index: torch.dtype = INT32
    experts: int = 3
    topk: int = 2

    tokens = "x"
    writes = ()

    def row_bytes(self, k):
        return k * self.weight.itemsize

    def arguments(self, m, n, k, draw):
        largest = 1 if self.weight == INT8 else 2
        x = draw.integers(-largest, largest, m, k) * 2.0 ** draw.integers(-1, 1, m, 1)
        if oracles.activated(self.activation, torch.tensor(16.0).double())[0] > 32:
            x /= 8  # or an activation that grows this fast would take float16 past its range
        ranks = torch.rand(m, self.experts, generator=draw.generator).argsort(1)
        arguments = {
            "x": x.to(self.x),
            **self._projection("w13", 2 * n, k, 48, draw),
            **self._projection("w2", k, n, 4, draw),
            "topk_weights": 16 * draw.scales(m, self.topk),
            "topk_ids": ranks[:, : self.topk].to(self.index).contiguous(),
        }
        return {name: tensor for name, tensor in arguments.items() if tensor is not None}

    def _projection(self, name, n, k, terms, draw):
        count = self.experts
        weight = torch.zeros(count * n, k)
        if k:
            places = draw.integers(0, k - 1, count * n, terms, dtype=INT64)
            weight.scatter_(1, places, draw.codes(count * n, terms, self.weight).float())
        shape = {"tensor": (count,), "block": (count, blocks(n), blocks(k))}
        scales = draw.scales(*shape.get(self.scales, (count, n, 1))).sqrt()
        if self.scales is None:
            weight *= scales.view(count * n, 1)
        return {
            name: weight.to(self.weight).view(count, n, k),
            f"{name}_scales": self.scales and scales / (32 if self.weight == INT8 else 1),
            f"{name}_bias": draw.normal(count, n, dtype=self.x) if self.bias else None,
        }

    def call(self, w13_scales=None, w2_scales=None, **arguments):
        scales = {"w13_scales": w13_scales, "w2_scales": w2_scales}
        return (qgemm.fused_moe(**arguments, **scales, activation=self.activation),)

    def expected(self, arguments, **options):
        arguments = {"w13_scales": None, "w2_scales": None} | arguments
        return expert_oracles.layer(**arguments, activation=self.activation, **options)

    def check(self, arguments, results):
        assert results[0].dtype == self.x
        oracles.assert_rounded_once(results[0], *self.expected(arguments))

    def dense_arguments(self, shape, device, draw):
        """Gaussian tokens and weights, whose error only a norm can judge."""
        arguments = self.build(shape, "cpu")
        arguments["x"] = draw.normal(*arguments["x"].shape, dtype=self.x)
        for name in ("w13", "w2"):
            values = draw.normal(*arguments[name].shape, dtype=FP32)
            spread = 8 / values.shape[2] ** 0.5
            if self.scales is None:
                values *= spread / 8
            else:
                values = (32 * values).round().clamp(-127, 127)
                arguments[f"{name}_scales"] *= spread / (1 if self.weight == INT8 else 32)
            arguments[name] = values.to(self.weight)
        return {name: tensor.to(device) for name, tensor in arguments.items()}


GROUPED_FP8 = Grouped("grouped_fp8")
GROUPED_INT8 = Grouped("grouped_int8", INT8, INT8, index=INT64)
GROUPED_BLOCK = Grouped("grouped_block", scales="block")
GROUPED_BF16 = Grouped("grouped_bf16", BF16, BF16, scales=None)
MASKED_FP8 = Masked("masked_fp8")
MASKED_BLOCK = Masked("masked_block", scales="block")
MASKED = [
    *(MASKED_FP8, MASKED_BLOCK),
    Masked("masked_int8", INT8, INT8, index=INT64),
    Masked("masked_bf16", BF16, BF16, scales=None),
]
PROBLEMS = Problems("cutlass_moe_mm")
MOE_FP8 = Layer("moe_fp8")
MOE_INT8 = Layer("moe_int8", INT8, index=INT64)
MOE_BLOCK = Layer("moe_block", scales="block")
MOE_BF16 = Layer("moe_bf16", BF16, scales=None)

GROUPED = [GROUPED_FP8, GROUPED_INT8, GROUPED_BLOCK, GROUPED_BF16]
LAYERS = [MOE_FP8, MOE_INT8, MOE_BLOCK, MOE_BF16]
EXPERTS = [*GROUPED, *MASKED[:3], PROBLEMS, *LAYERS]
# For the faults that make Triton compile more kernels for each case.
FEW_EXPERTS = [GROUPED_BLOCK, MASKED_BLOCK, PROBLEMS, MOE_FP8]
