"""MoE layers of other libraries' GEMMs, between vLLM's own passes, as vLLM puts them together."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from contest import Runs, installed, vllm_module
from qgemm._core.formats import SQUARE_BLOCK
from suites import humming_peer
from suites.experts import Layer


def fused_moe_module(name: str) -> Any:
    return vllm_module(f"model_executor.layers.fused_moe.{name}")


def humming_runs(layer: Layer, tokens: str) -> Runs:
    """Its first GEMM either gathers the tokens itself, or is given them sorted."""
    weights = layer.w13.whole(), layer.w2.whole()

    def prepare(run: Callable[..., Tensor], layout: str, squares: bool) -> Callable[[int], Tensor]:
        rows = layer.weights.numel()
        gemms = (humming_peer.Layer(w, tokens, rows, layout, squares=squares) for w in weights)
        return functools.partial(run, layer, *gemms)

    gathering = functools.partial(prepare, _gathering, "indexed")
    sorting = functools.partial(prepare, _sorting, "grouped_contiguous")
    runs = humming_peer.runs(gathering, *weights)
    return runs | humming_peer.runs(sorting, *weights, name="Humming sorted")


def _gathering(layer: Layer, up: humming_peer.Layer, down: humming_peer.Layer, copy: int) -> Tensor:
    x, _, w2, weights, routings = layer

    @functools.cache
    def tiles(rows: int) -> dict[str, Any]:
        align = fused_moe_module("moe_align_block_size").moe_align_block_size
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        return dict(zip(names, align(routings[copy], rows, len(w2.each)), strict=True))

    both = up(*up.quantize(x), top_k=weights.shape[1], **tiles(up.tile_rows))
    results = down(*down.quantize(both, gated=True), **tiles(down.tile_rows))
    combine = fused_moe_module("moe_fused_mul_sum").moe_fused_mul_sum
    return combine(results.unflatten(0, weights.shape), weights)


def _sorting(layer: Layer, up: humming_peer.Layer, down: humming_peer.Layer, copy: int) -> Tensor:
    x, _, w2, weights, routings = layer
    passes, out = fused_moe_module("moe_permute_unpermute"), torch.empty_like(x)
    a, scales, offsets, rows, _ = passes.moe_permute(*up.quantize(x), routings[copy], len(w2.each))
    both = up(a, scales, expert_layout=offsets)
    results = down(*down.quantize(both, gated=True), expert_layout=offsets)
    passes.moe_unpermute(out, results, weights, rows, offsets)
    return out


def deep_gemm(layer: Layer, copy: int) -> Tensor:
    x, w13, w2, weights, routings = layer
    passes, ids, out = fused_moe_module("deep_gemm_utils"), routings[copy], torch.empty_like(x)
    quantizers = vllm_module("model_executor.layers.quantization.utils.fp8_utils")
    tokens = quantizers.per_token_group_quant_fp8(x, SQUARE_BLOCK[1], use_ue8m0=False)
    a, scales, owners, rows, alignment = passes.deepgemm_moe_permute(
        *tokens, ids, len(w2.each), None, None
    )
    both, results = (x.new_empty(len(a), stack.codes.shape[1]) for stack in (w13, w2))
    gemm = installed("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
    with vllm_module("utils.deep_gemm").mk_alignment_scope(alignment):
        gemm((a, scales), (w13.codes, w13.scales), both, owners)
        hidden = quantizers.silu_mul_per_token_group_quant_fp8_colmajor(both, use_ue8m0=False)
        gemm(hidden, (w2.codes, w2.scales), results, owners)
    passes.deepgemm_unpermute_and_reduce(results, ids, weights, rows, None, out)
    return out
