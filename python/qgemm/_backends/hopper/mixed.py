"""`matmul` and the MoE layer for MX weights, on the native kernels. Triton takes the rest."""

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.encodings import Operand
from qgemm._backends.hopper import layouts, portable
from qgemm._backends.protocol import Projection

# As csrc/plan/mx_tile.h and csrc/kernels/moe/passes.h have them.
_STEP = 128  # bytes of a row of weights
GATES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "swiglu_oai": 3}

_MOST_UNSTAGED = 64  # tokens that the product puts in its order of K faster than a pass before it
_MANY_TOKENS = 1024  # from here, the weights are best decoded once, and not for each tile
_MANY_RESULTS = 2**21  # and from here, a 16-bit product has no reason to split K


def matmul(
    out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool
) -> None:
    if b.scaling != "mx" or a.scaling not in (None, "mx") or not k:
        reason = "the native kernel takes MX weights, by 16-bit or MX tokens"
        portable.backend(reason).matmul(out, a, b, k, bias, accumulate)
        return
    target = layouts.writable(out)
    if target is not out and accumulate:
        target.copy_(out)
    if len(out) >= _MANY_TOKENS and out.numel() >= _MANY_RESULTS and a.element != "float16":
        _multiply_decoded(target, _decoded(a, k), _decoded(b, k).t(), bias, accumulate)
    else:
        _multiply_coded(target, a, b, k, bias, accumulate)
    if target is not out:
        out.copy_(target)


def _parts(side: Operand) -> tuple[Tensor, Tensor | None]:
    scales = None if side.scales is None else layouts.readable(side.scales)
    return layouts.for_tma(side.data, k_axis=1), scales


def _multiply_coded(
    out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool
) -> None:
    staged = None
    if a.element != "bfloat16" or len(out) > _MOST_UNSTAGED:
        rows = len(out) * (2 if a.element == "float16" else 1)
        step = _STEP * (2 if b.element == "e2m1" else 1)
        staged = out.new_empty((rows, k + -k % step), dtype=torch.bfloat16)
        _trace.kernel("stage: the tokens in bfloat16, in the order of the decoded weights")
    ops = torch.ops.qgemm_hopper
    ops.mx_mm.default(out, staged, *_parts(a), *_parts(b), bias, k, accumulate)
    if _trace.active():
        _trace.kernel(ops.last_mx_plan())


def _decoded(side: Operand, k: int) -> Tensor:
    if side.scales is None:
        return side.data
    values = side.data.new_empty((len(side.data), k + -k % 8), dtype=torch.bfloat16)
    torch.ops.qgemm_hopper.mx_decode.default(values, *_parts(side), k)
    _trace.kernel(f"decode: {side.element} to bfloat16")
    return values[:, :k]


def _multiply_decoded(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool
) -> None:
    _trace.kernel("torch's bfloat16 product")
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


def fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Projection,
    w2: Projection,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
) -> None:
    if reason := _obstacle(w13, w2, topk_ids.numel()):
        routing = (topk_weights, topk_ids, expert_map)
        portable.backend(reason).fused_moe(out, x, w13, w2, *routing, activation)
        return
    ops, (count, rows, _) = torch.ops.qgemm_hopper, w13.weight.shape
    sizes = (topk_ids.numel(), count, x.shape[1], rows // 2)
    size = ops.mx_moe_workspace.default(*sizes, x.dtype == torch.float16)
    ops.mx_moe.default(
        *(out, x.new_empty(size, dtype=torch.uint8), layouts.for_packets(x)),
        *(*_with_dense_scales(w13), *_with_dense_scales(w2)),
        *(topk_weights.contiguous(), topk_ids.contiguous(), expert_map, GATES[activation]),
    )
    if _trace.active():
        _trace.kernel("scatter: sort the choices, and copy each token into its experts' rows")
        _trace.kernel(f"{ops.last_mx_plan(True)}, then {activation}")
        _trace.kernel(ops.last_mx_plan())
        _trace.kernel("combine: sum each token's rows by the router's weights")


def _with_dense_scales(projection: Projection) -> Projection:
    scales = projection.scales
    if scales is None or scales.stride(2) == 1:
        return projection
    return projection._replace(scales=scales.contiguous())


def _obstacle(w13: Projection, w2: Projection, choices: int) -> str | None:
    count, hidden, _ = w2.weight.shape
    if not (layouts.stack_suits_tma(w13.weight) and layouts.stack_suits_tma(w2.weight)):
        return "the weights' rows are not dense runs of K that start on 16 bytes"
    if hidden % 8:
        return "the native kernels need H to be a multiple of 8"
    # At 8 tokens by 32 channels at least, an int counts the tiles.
    if (choices // 4 + count) * (max(hidden, w13.weight.shape[1]) // 32 + 8) >= 2**31:
        return "the native kernel might have too many tiles to count"
    return None
