"""A case, as cases.py describes them, for each op that launches a kernel."""

from dataclasses import dataclass

import torch

import oracles
import qgemm
from cases import BY_NAME, CORE_LINEARS, CORE_PRODUCTS, CORE_QUANTIZERS, OPS, Case
from expert_cases import GROUPED_BLOCK, GROUPED_INT8, MOE_BLOCK, MOE_FP8, PROBLEMS
from format_cases import (
    BLOCK_GRADIENT,
    DUAL_BLOCK,
    DUAL_HIFLOAT8,
    DUAL_MXFP4,
    MXFP4_WEIGHTS,
    MXFP8_GRADIENT,
)
from operands import BF16, E4M3, E5M2, FP32, poisoned
from sparse_cases import SPARSE_FP8, SPARSE_INT8

SMALL = (7, 144, 272)


@dataclass(frozen=True)
class Addmm(Case):
    """Small integers, so that the float32 result is exact."""

    def arguments(self, m, n, k, draw):
        shapes = {"bias": (n,), "mat1": (m, k), "mat2": (k, n)}
        return {name: draw.integers(-4, 4, *shape).to(BF16) for name, shape in shapes.items()}

    def call(self, **arguments):
        return (qgemm.addmm(**arguments, beta=2, alpha=0.5),)

    def check(self, arguments, results):
        bias, mat1, mat2 = (tensor.double() for tensor in arguments.values())
        oracles.assert_rounded_once(results[0], 2 * bias + mat1 @ mat2 / 2, 0)


@dataclass(frozen=True)
class Combine(Case):
    """`reduce` over three experts, with small integers again."""

    x: torch.dtype = E4M3

    def arguments(self, m, n, k, draw):
        return {
            "x": draw.codes(3 * m, n, self.x).view(m, 3, n),
            "mask": draw.integers(0, 3, m, 3, 1).bool(),
            "scale": draw.integers(1, 9, m, 3, 1).float(),
        }

    def call(self, **arguments):
        return qgemm.reduce(**arguments, dim=1, y_dtype=FP32)[:1]

    def check(self, arguments, results):
        x, mask, scale = (tensor.double() for tensor in arguments.values())
        oracles.assert_rounded_once(results[0], (x * mask * scale).sum(1), 0)


@dataclass(frozen=True)
class Preparation(Case):
    """vLLM's three ops that describe groups, each of which must find the same sizes."""

    def arguments(self, m, n, k, draw):
        ids = draw.integers(0, 3, m, 2)
        counts = ids.flatten().bincount(minlength=4).int()
        return {
            "ids": ids,
            "counts": counts,
            "offsets": poisoned(5, dtype=torch.int32),
            "orders": poisoned(2, 2 * m, dtype=torch.int32),
            "sizes": poisoned(3, 2, 4, 3, dtype=torch.int32),
        }

    def call(self, ids, counts, offsets, orders, sizes):
        OPS.get_cutlass_moe_mm_data(ids, offsets, *sizes[0], *orders, 4, 100, 200)
        OPS.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
            offsets, *sizes[1], 100, 200, False
        )
        OPS.get_cutlass_batched_moe_mm_data(offsets[:4], *sizes[2], counts, 4, 64, 100, 200)
        return (sizes,)

    def check(self, arguments, results):
        # M and N may be swapped, but their sum is the same.
        rows = results[0][..., :2].sum(-1) - 200
        assert torch.equal(rows, arguments["counts"].long().expand_as(rows))


# Those whose kernels or tiles depend on the device's traits.
BY_TRAITS = [
    *(*CORE_PRODUCTS, BY_NAME["e4m3_e5m2"]),
    *(GROUPED_INT8, GROUPED_BLOCK, MOE_FP8),
    *(Addmm("addmm"), Combine("reduce_e4m3"), Combine("reduce_e5m2", E5M2)),
    *(DUAL_BLOCK, MXFP8_GRADIENT, BLOCK_GRADIENT, SPARSE_FP8),
]
EVERY_OP = [
    *(*BY_TRAITS, BY_NAME["fp8_promoted"], *CORE_LINEARS, *CORE_QUANTIZERS),
    *(PROBLEMS, MOE_BLOCK, Preparation("preparation")),
    *(DUAL_MXFP4, DUAL_HIFLOAT8, MXFP4_WEIGHTS, SPARSE_INT8),
]
