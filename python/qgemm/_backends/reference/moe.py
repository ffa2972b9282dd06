"""The MoE layer, as a sort and two grouped GEMMs with float32 results."""

import torch
from torch import Tensor

from qgemm._backends.reference.gemm import gemm
from qgemm._backends.reference.quantize import quantize
from qgemm._backends.reference.route import local_experts, sorted_choices
from qgemm._core import invariance
from qgemm._core.epilogue import Epilogue
from qgemm._core.groups import GroupLayout
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Moe, Quantize


def moe(problem: Moe) -> None:
    x, format = problem.x, problem.x_format
    count, topk = len(problem.w13.data), problem.topk_ids.shape[1]
    experts = local_experts(problem.topk_ids, problem.expert_map, count)
    choices, ends = sorted_choices(experts, count)
    tokens, places = choices // topk, choices % topk

    def project(rows: Tensor, weights: Operand, bias: Tensor | None) -> Tensor:
        a = Operand.plain(rows)
        if format is not None:
            a = Operand.empty(format, len(rows), weights.k, rows.device)
            quantize(Quantize(rows, a, format.rule))
        out = rows.new_empty((len(rows), weights.data.shape[1]), dtype=torch.float32)
        gemm(Gemm(out, a, weights, Epilogue(bias), GroupLayout("offsets", ends)))
        return out

    total = x.new_zeros(x.shape, dtype=torch.float32)
    if len(choices):
        rows, weights = x[tokens], problem.topk_weights[tokens, places, None]
        if problem.weighted_inputs:
            rows = (rows * weights).to(x.dtype if format is None else torch.float32)
        hidden = invariance.by_token(
            problem.gate.__call__, project(rows, problem.w13, problem.w13_bias)
        )
        if x.dtype != torch.float16:  # whose range may hold the result, but not these
            hidden = hidden.to(x.dtype)
        down = project(hidden, problem.w2, problem.w2_bias)
        if not problem.weighted_inputs:
            down *= weights
        for place in range(topk):
            total[tokens[places == place]] += down[places == place]
    problem.out.copy_(total)
