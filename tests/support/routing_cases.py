"""Cases, as cases.py describes them, for vLLM's three ops that describe groups.

M counts tokens, and N and K are only copied into the results.
"""

from dataclasses import dataclass

import torch

from tests.ops.moe.test_grouped_vllm_ops import check_sorting, problems, sorting_arguments
from tests.support.cases import OPS, Case
from tests.support.expert_cases import INT32
from tests.support.operands import poisoned

N, K = 48, 80  # as `sorting_arguments` has them
PROBLEM_SIZES = ("problem_sizes1", "problem_sizes2")


@dataclass(frozen=True)
class Routing(Case):
    experts: int = 4
    index: torch.dtype = INT32

    def call(self, **arguments):
        self.op(**arguments)
        return tuple(arguments[name] for name in self.writes)

    def _blank_sizes(self):
        return {name: poisoned(self.experts, 3, dtype=INT32) for name in PROBLEM_SIZES}

    def _check_sizes(self, results, sizes, swap):
        assert results[0].tolist() == problems(sizes.tolist(), 2 * N, K, swap)
        assert results[1].tolist() == problems(sizes.tolist(), K, N, swap)


@dataclass(frozen=True)
class Sorting(Routing):
    topk: int = 3
    padded: bool = False
    gated: bool = True

    tokens = "topk_ids"

    @property
    def writes(self):
        names = (*PROBLEM_SIZES, "expert_offsets", "input_permutation", "output_permutation")
        return (*names, "blockscale_offsets", "sorted_expert_ids") if self.padded else names

    def arguments(self, m, n, k, draw):
        ids = draw.integers(-1, self.experts, m, self.topk, dtype=self.index)
        given = sorting_arguments(ids, self.experts, self.padded)
        return {name: given[name] for name in ("topk_ids", *self.writes)}

    def op(self, **arguments):
        OPS.get_cutlass_moe_mm_data(
            **arguments, num_experts=self.experts, n=N, k=K, is_gated=self.gated
        )

    def check(self, arguments, results):
        written = dict(zip(self.writes, results, strict=True))
        check_sorting(arguments | written | {"num_experts": self.experts}, self.gated)


@dataclass(frozen=True)
class SizesFromOffsets(Routing):
    swap: bool = False

    tokens = "offsets"
    writes = PROBLEM_SIZES

    def arguments(self, m, n, k, draw):
        offsets = draw.integers(0, m, self.experts + 1, dtype=self.index).sort().values
        return {"offsets": offsets, **self._blank_sizes()}

    def op(self, offsets, problem_sizes1, problem_sizes2):
        OPS.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
            offsets, problem_sizes1, problem_sizes2, N, K, self.swap
        )

    def check(self, arguments, results):
        self._check_sizes(results, arguments["offsets"].diff(), self.swap)


@dataclass(frozen=True)
class BatchedSizes(Routing):
    padded_m: int = 20

    tokens = "expert_num_tokens"
    writes = (*PROBLEM_SIZES, "expert_offsets")

    def arguments(self, m, n, k, draw):
        return {
            "expert_num_tokens": draw.integers(0, self.padded_m, self.experts, dtype=self.index),
            "expert_offsets": poisoned(self.experts, dtype=self.index),
            **self._blank_sizes(),
        }

    def op(self, **arguments):
        OPS.get_cutlass_batched_moe_mm_data(
            **arguments, num_local_experts=self.experts, padded_m=self.padded_m, n=N, k=K
        )

    def check(self, arguments, results):
        swap = self.experts * self.padded_m <= 64
        self._check_sizes(results, arguments["expert_num_tokens"], swap)
        assert results[2].tolist() == [group * self.padded_m for group in range(self.experts)]
