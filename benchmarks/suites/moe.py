"""A whole FP8 mixture-of-experts layer after its router, from bf16 to bf16."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import qgemm
from contest import CONTEXT, Contest, Runs, installed
from problems import gaussian, least_microseconds
from qgemm._core.formats import SQUARE_BLOCK
from suites import experts, moe_peers
from suites.experts import Layer
from suites.moe_peers import fused_moe_module

# Of the norm. Gate, up and their product each bring an E4M3 rounding of at most 2^-4 / sqrt(3).
TOLERANCE = 0.07


def contest(
    format: str, tokens: int, count: int, topk: int, hidden: int, inner: int, *, skewed: bool
) -> Contest:
    w13 = experts.stack(format, count, 2 * inner, hidden)
    w2 = experts.stack(format, count, hidden, inner)
    routings = experts.routings(tokens, topk, w13, skewed)
    weights = gaussian(tokens, topk, dtype=torch.float32).softmax(1)
    layer = Layer(gaussian(tokens, hidden), w13, w2, weights, routings)

    operands = layer.x, w13.codes, w2.codes, w13.scales, w2.scales, weights
    runs: Runs = {"qgemm": lambda copy: qgemm.fused_moe(*operands, routings[copy])}
    if installed("vllm"):
        runs["vLLM Triton"] = functools.partial(_vllm_triton, layer, format == "fp8_block")
        if format == "fp8":
            runs["vLLM CUTLASS"] = _vllm_cutlass(layer)
        elif installed("deep_gemm"):
            runs["DeepGEMM"] = functools.partial(moe_peers.deep_gemm, layer)
        runs |= moe_peers.humming_runs(layer, format)
    if experts.torch_has_grouped_kernels():
        runs[CONTEXT] = functools.partial(_torch_bf16, layer)

    each_expert, used = 3 * hidden * inner, fmean(len(ids.unique()) for ids in routings)
    traffic = used * each_expert + 2 * layer.x.nbytes
    floor = least_microseconds(2 * tokens * topk * each_expert, traffic)
    label = f"{tokens} tokens, {topk} of {count}x{hidden}x{inner}"
    expected = experts.float32_layer(layer.x, w13, w2, weights, routings[0], "silu")
    return Contest(label, floor, runs, expected, len(routings), TOLERANCE, is_layer=True)


def _torch_bf16(layer: Layer, copy: int) -> Tensor:
    x, (tokens, topk) = layer.x, layer.weights.shape
    ids, order = layer.routings[copy].flatten().sort()
    every_id = torch.arange(len(layer.w2.wide), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(ids, every_id, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // topk], layer.w13.wide.mT, ends).chunk(2, dim=1)
    hidden = functional.silu(gate) * up
    down = torch._grouped_mm(hidden, layer.w2.wide.mT, ends)
    down = torch.empty_like(down).index_copy_(0, order, down).view(tokens, topk, -1)
    return (down * layer.weights.to(x.dtype)[..., None]).sum(1)


def _vllm_triton(layer: Layer, blocks: bool, copy: int) -> Tensor:
    x, w13, w2, weights, routings = layer
    config = fused_moe_module("config").fp8_w8a8_moe_quant_config(
        w13.scales,
        w2.scales,
        per_act_token_quant=not blocks,
        per_out_ch_quant=not blocks,
        block_shape=list(SQUARE_BLOCK) if blocks else None,
    )
    fused_experts = fused_moe_module("fused_moe").fused_experts
    return fused_experts(x, w13.codes, w2.codes, weights, routings[copy], quant_config=config)


def _vllm_cutlass(layer: Layer) -> Callable[[int], Tensor]:
    x, w13, w2, weights, routings = layer
    (tokens, topk), (count, hidden, inner) = weights.shape, w2.codes.shape
    sizes = {
        "ab_strides1": hidden,
        "ab_strides2": inner,
        "c_strides1": 2 * inner,
        "c_strides2": hidden,
    }
    strides = {name: torch.full((count,), size, device=x.device) for name, size in sizes.items()}

    @functools.cache
    def scratch() -> Any:
        return fused_moe_module("moe_permute_unpermute").MoEPermuteScratch(
            max_num_tokens=tokens,
            topk=topk,
            num_experts=count,
            num_local_experts=count,
            device=x.device,
        )

    def run(copy: int) -> Tensor:
        codes, scales = torch.empty_like(x, dtype=w2.codes.dtype), weights.new_empty(tokens, 1)
        installed("vllm").dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
        # vLLM too keeps the result in its first workspace.
        first, second = (x.new_empty(tokens * topk, max(n, hidden)) for n in (2 * inner, inner))
        out = first.flatten()[: x.numel()].view_as(x)
        fused_moe_module("experts.cutlass_moe").run_cutlass_moe_fp8(
            *(out, codes, w13.codes, w2.codes, routings[copy]),
            activation=fused_moe_module("activation").MoEActivation.SILU,
            global_num_experts=count,
            expert_map=None,
            w1_scale=w13.scales,
            w2_scale=w2.scales,
            a1q_scale=scales,
            a2_scale=None,
            **strides,
            workspace13=first,
            workspace2=second,
            expert_num_tokens=None,
            out_dtype=x.dtype,
            per_act_token=True,
            per_out_ch=True,
            use_batched_format=False,
            topk_weights=weights,
            permute_scratch=scratch(),
        )
        return out

    return run
