"""A whole FP8 MLP with its residual and norm, from bf16 to bf16, scaled by token and by channel."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import qgemm
from contest import Contest, Runs, installed
from problems import gaussian, least_microseconds
from qgemm._cli import timing
from suites import humming_peer, moe

EPS, FP8 = 1e-5, torch.float8_e4m3fn
Quantized = tuple[Tensor, Tensor]  # codes and scales


def contest(m: int, hidden: int, inner: int) -> Contest:
    """Some add into their residual, so each has its own, and only a first call can be checked."""
    x, residual, gain = gaussian(m, hidden), gaussian(m, hidden), 1 + gaussian(hidden) / 4
    sizes = (2 * inner, hidden), (hidden, inner)
    w13, w2 = (qgemm.quantize(gaussian(n, k) * k**-0.5, "fp8") for n, k in sizes)
    copies = [(w13.data.clone(), w2.data.clone()) for _ in range(timing.copies_for(w13.data))]

    def with_qgemm(own: Tensor, copy: int) -> Tensor:
        weights = *copies[copy], w13.scales, w2.scales
        return qgemm.fused_mlp(x, *weights, norm_weight=gain, eps=EPS, residual=own)

    def chained(
        norm: Callable[..., Quantized],
        gate: Callable[[Tensor], Quantized],
        gemm: Callable[..., Tensor],
        own: Tensor,
        copy: int,
    ) -> Tensor:
        first, second = copies[copy]
        return gemm(*gate(gemm(*norm(x, own, gain), first, w13.scales)), second, w2.scales)

    def with_humming(_: bool) -> Callable[[int], Tensor]:
        up, down = (humming_peer.Layer(w, "fp8", m, copies=len(copies)) for w in (w13, w2))
        norm = functools.partial(passes.get("vLLM", passes["Inductor"])[0], x, residual.clone())
        return lambda copy: down(*down.quantize(up(*norm(gain), copy), gated=True), copy)

    torch.compiler.reset()  # or the shapes would pass its limit on recompiling
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    compiled_norm = compiled(_torch_norm)
    passes: dict[str, tuple[Callable[..., Quantized], Callable[[Tensor], Quantized]]] = {
        "Inductor": (lambda *inputs: compiled_norm(*inputs)[0], compiled(_torch_gate))
    }
    gemms = {"torch": _torch_gemm}
    if installed("vllm"):
        passes["vLLM"], gemms["CUTLASS"] = (_vllm_norm, _vllm_gate), _vllm_gemm
    runs: Runs = {"qgemm": functools.partial(with_qgemm, residual.clone())}
    for around, gemm in itertools.product(passes, gemms):
        steps = *passes[around], gemms[gemm]
        runs[f"{around} + {gemm}"] = functools.partial(chained, *steps, residual.clone())
    runs |= humming_peer.runs(with_humming, w13, w2)

    normal = functional.rms_norm(x.float() + residual, (hidden,), gain.float(), EPS)
    gate, up = (normal @ w13.dequantize().t()).chunk(2, 1)
    expected = (functional.silu(gate) * up) @ w2.dequantize().t()
    floor = least_microseconds(6 * m * hidden * inner, 3 * hidden * inner + 4 * x.nbytes)
    label = f"{m} tokens, {hidden}x{inner}"
    return Contest(label, floor, runs, expected, len(copies), moe.TOLERANCE)


def _torch_quantized(values: Tensor) -> Quantized:
    largest = torch.finfo(FP8).max
    scales = (values.abs().amax(1, keepdim=True) / largest).clamp(min=2.0**-126)
    return (values / scales).clamp(-largest, largest).to(FP8), scales


def _torch_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Quantized, Tensor]:
    """It gives the new residual too, out of place, as in vLLM's compiled models."""
    total = x.float() + residual
    normal = total * (total.square().mean(1, keepdim=True) + EPS).rsqrt()
    return _torch_quantized(normal * gain), total.to(x.dtype)


def _torch_gate(both: Tensor) -> Quantized:
    gate, up = both.float().chunk(2, 1)
    return _torch_quantized(functional.silu(gate) * up)


def _torch_gemm(a: Tensor, a_scales: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    operands = a, weight.t(), a_scales, scales.t()
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)


def _empty_quantized(x: Tensor) -> Quantized:
    return torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)


def _vllm_norm(x: Tensor, residual: Tensor, gain: Tensor) -> Quantized:
    codes, scales = _empty_quantized(x)
    installed("vllm").rms_norm_dynamic_per_token_quant(codes, x, gain, scales, EPS, None, residual)
    return codes, scales


def _vllm_gate(both: Tensor) -> Quantized:
    hidden = both.new_empty(len(both), both.shape[1] // 2)
    codes, scales = _empty_quantized(hidden)
    installed("vllm").silu_and_mul(hidden, both)
    installed("vllm").dynamic_per_token_scaled_fp8_quant(codes, hidden, scales, None)
    return codes, scales


def _vllm_gemm(a: Tensor, a_scales: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    out = a.new_empty(len(a), len(weight), dtype=torch.bfloat16)
    installed("vllm").cutlass_scaled_mm(out, a, weight.t(), a_scales, scales.t(), None)
    return out
