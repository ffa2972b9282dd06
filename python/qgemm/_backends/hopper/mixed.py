"""GEMMs and the MoE layer with MX weights."""

import torch
from torch import Tensor

from qgemm._backends.hopper import layouts, native
from qgemm._backends.hopper.grouped import TOO_MANY_TILES
from qgemm._core import trace
from qgemm._core.formats import E2M1
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Kernel, Moe
from qgemm._core.sizes import aligned

_MOST_UNSTAGED = 64  # tokens that the GEMM puts in its order of K faster than a pass before it
_MANY_TOKENS = 1024  # from here, the weights are best decoded once, and not for each tile
_MANY_RESULTS = 2**21  # and from here, a 16-bit GEMM has no reason to split K


def _unsupported(problem: Gemm) -> str | None:
    out, a, b, epilogue, _, _ = problem
    if not (b.format.is_mx and (a.format.is_mx or a.format.element.bits == 16) and a.k):
        return "no native kernel takes this pair of formats"
    accumulates = epilogue.residual is out and epilogue.beta == 1
    if epilogue.activation is not None or not (epilogue.residual is None or accumulates):
        return "the native MX kernel takes no activation, and no residual but its output"
    return None


def _run(problem: Gemm) -> None:
    out, a, b, epilogue, _, _ = problem
    target, accumulate = layouts.writable(out), epilogue.residual is not None
    if target is not out and accumulate:
        target.copy_(out)
    m, n = out.shape
    if m >= _MANY_TOKENS and m * n >= _MANY_RESULTS and a.format.dtype != torch.float16:
        _multiply_decoded(target, _decoded(a), _decoded(b).t(), epilogue.bias, accumulate)
    else:
        _multiply_coded(target, a, b, epilogue.bias, accumulate)
    if target is not out:
        out.copy_(target)


def _parts(operand: Operand) -> tuple[Tensor, Tensor | None, str]:
    scales = None if operand.scales is None else layouts.readable(operand.scales)
    return layouts.for_tma(operand.data), scales, operand.format.element.name


def _multiply_coded(
    out: Tensor, a: Operand, b: Operand, bias: Tensor | None, accumulate: bool
) -> None:
    staged, m = None, out.shape[0]
    if a.format.dtype != torch.bfloat16 or m > _MOST_UNSTAGED:
        rows = m * (2 if a.format.dtype == torch.float16 else 1)
        pitch = native.ask("mx_staged_pitch", b.format.element.name, a.k)
        staged = out.new_empty((rows, pitch), dtype=torch.bfloat16)
    native.launch("mx_mm", out, staged, *_parts(a), *_parts(b), bias, a.k, accumulate)


def _decoded(operand: Operand) -> Tensor:
    if operand.scales is None:
        return operand.data
    values = operand.data.new_empty(len(operand.data), aligned(operand.k, 2), dtype=torch.bfloat16)
    native.launch("mx_decode", values, *_parts(operand), operand.k)
    return values[:, : operand.k]


def _multiply_decoded(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool
) -> None:
    trace.kernel("torch's bfloat16 GEMM")
    addends = [each for each in (out if accumulate else None, bias) if each is not None]
    if not addends and out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif len(addends) == 1 and out.dtype == addends[0].dtype == a.dtype:
        torch.addmm(addends[0], a, b, out=out)
    else:
        total = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
        if not accumulate:
            torch.mm(a, b, torch.float32, out=total)
        else:
            torch.addmm(total.copy_(out), a, b, torch.float32, out=total)
        if bias is not None:
            torch.add(total, bias, out=out)
        elif total is not out:
            out.copy_(total)


def _moe_unsupported(problem: Moe) -> str | None:
    w13, w2, hidden = problem.w13, problem.w2, problem.w13.k
    if w13.format.element is not E2M1 or problem.x_format is not None:
        return "the native MX layer takes only MXFP4 weights, by 16-bit tokens"
    if not (layouts.suits_tma(w13.data) and layouts.suits_tma(w2.data)):
        return layouts.UNALIGNED_WEIGHTS
    if hidden % 8:
        return "the native kernels need H to be a multiple of 8"
    # At 8 tokens by 32 channels at least, an int counts the tiles.
    tiles_down = problem.topk_ids.numel() // 4 + w2.data.shape[0]
    if tiles_down * (max(hidden, 2 * w2.k) // 32 + 8) >= 2**31:
        return TOO_MANY_TILES
    return native.lacks(problem.activation, True)


def _run_moe(problem: Moe) -> None:
    out, x, _, w13, w2, w13_bias, w2_bias, activation, weights, ids, expert_map = problem
    sizes = ids.numel(), w13.data.shape[0], w13.k, w2.k
    size = native.ask("mx_moe_workspace", *sizes, x.dtype == torch.float16)
    native.launch(
        "mx_moe",
        *(out, x.new_empty(size, dtype=torch.uint8), layouts.for_packets(x)),
        *(w13.data, _dense_scales(w13), w13_bias, w2.data, _dense_scales(w2), w2_bias),
        *(weights.contiguous(), ids.contiguous(), expert_map, activation),
    )


def _dense_scales(weights: Operand) -> Tensor | None:
    scales = weights.scales
    return scales if scales is None or scales.stride(2) == 1 else scales.contiguous()


GEMM = Kernel(_run, _unsupported)
MOE = Kernel(_run_moe, _moe_unsupported)
