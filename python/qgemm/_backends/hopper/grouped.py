"""Grouped and batched W8A8 GEMMs, and the MoE layer that is made of them."""

import torch
from torch import Tensor

from qgemm._backends.hopper import dense, layouts, native, ptr_array
from qgemm._core.epilogue import CLAMPS
from qgemm._core.formats import E4M3, INT8, Format
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, Kernel, Moe, is_w8a8

_NOT_MIXED = None, None, None, 0, 0, False


def stack_obstacle(weights: Operand) -> str | None:
    """Why the kernels cannot read a stack of `weights`, which is too large to copy."""
    if weights.data.shape[0] > native.limit("groups"):
        return f"the native kernels take at most {native.limit('groups')} groups"
    return None if weights.k and layouts.suits_tma(weights.data) else layouts.UNALIGNED_WEIGHTS


def _obstacle(tokens: Format | None, weights: Operand) -> str | None:
    element = weights.format.element
    alike = tokens is not None and tokens.element is element and is_w8a8(tokens, weights.format)
    if not alike or element not in (E4M3, INT8):
        return "the native grouped kernels take only E4M3 and INT8, or prepacked experts"
    return stack_obstacle(weights)


def _unsupported(problem: Gemm) -> str | None:
    out, a, b, _, groups, _ = problem
    if groups.problem_sizes is not None:
        # Wrong sizes may give every group all the rows, and the kernel counts its tiles in an int.
        m, n = out.shape
        if b.data.shape[0] * (m // 16 + 1) * (n // 64 + 1) >= 2**31:
            return "the native kernel might have too many tiles to count"
    if groups.strides is not None and not layouts.suits_tma(a.data):
        return "the tokens' rows do not start on 16 bytes, and a copy would undo their strides"
    return _obstacle(a.format, b)


def run_groups(problem: Gemm, own_kernel: bool = True) -> None:
    """The ptr-array kernel takes groups with strides of their own, or without `own_kernel` all."""
    out, a, b, epilogue, groups, _ = problem
    target = layouts.writable(out)
    sizes = None if groups.problem_sizes is None else groups.problem_sizes.contiguous()
    operands = layouts.for_tma(a.data), b.data, a.scales, b.scales
    strided: tuple = ()
    if groups.strides or not own_kernel:
        strided = *(groups.strides or [None] * 3), ptr_array.workspace(out, len(b.data)), own_kernel
    native.launch(
        "grouped_mm",
        target,
        *operands,
        groups.offsets,
        sizes,
        epilogue.bias,
        *strided,
    )
    if target is not out:
        out.copy_(target)


def _batch_unsupported(problem: Gemm) -> str | None:
    return dense.epilogue_obstacle(problem.epilogue) or _obstacle(problem.a.format, problem.b)


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, 1)


def _run_batch(problem: Gemm) -> None:
    """The kernels take the matrices' rows as one run, which is a copy unless the strides allow."""
    out, a, b, epilogue, groups, fast_accum = problem
    target = out.flatten(0, 1)
    if layouts.writable(target) is not target:
        target = target.contiguous()  # with the rows that masked groups leave as they are
    residual = _rows(epilogue.residual)
    native.launch(
        "batched_mm",
        *(target, layouts.for_tma(a.data.flatten(0, 1)), b.data),
        *(_rows(a.scales) if a.format.block is None else a.scales, b.scales, epilogue.bias),
        *(epilogue.column_sums, _rows(a.zero_points), epilogue.activation, fast_accum),
        _rows(epilogue.row_bias),
        None if residual is None else layouts.readable(residual),
        *(epilogue.out_scale, groups.counts, groups.expected_rows),
    )
    if target.data_ptr() != out.data_ptr():
        out.copy_(target.view(out.shape))


def layer_obstacle(problem: Moe) -> str | None:
    """Why the passes around the two GEMMs cannot run, whatever the weights' format."""
    hidden, inner, longest = problem.w13.k, problem.w2.k, native.limit("moe_row")
    if problem.topk_ids.shape[1] > native.limit("topk"):
        return f"the native kernels take at most {native.limit('topk')} experts a token"
    if problem.x_format is not None and problem.x_format.rule.power_of_two:
        return "the native layer does not round its scales to powers of two"
    if hidden % 8 or inner % 8 or max(hidden, inner) > longest:
        return f"the native kernels need H and I to be multiples of 8, up to {longest}"
    return native.lacks(problem.gate.activation, True)


def _moe_unsupported(problem: Moe) -> str | None:
    tokens = problem.x_format
    return (
        layer_obstacle(problem) or _obstacle(tokens, problem.w13) or _obstacle(tokens, problem.w2)
    )


def run_layer(problem: Moe, mixed_workspace: tuple = (), mixed_weights: tuple = _NOT_MIXED) -> None:
    """The tuples are the two native ops' further arguments for mixed-input experts."""
    out, x, _, w13, w2, w13_bias, w2_bias, gate, weights, ids, expert_map, weighted = problem
    sizes = ids.numel(), w13.data.shape[0], w13.k, w2.k
    size = native.ask("moe_workspace", *sizes, x.dtype == torch.float16, *mixed_workspace)
    options: tuple = ()
    if weighted or not gate.gated or gate.gate_limit or gate.up_limit:
        limits = gate.gate_limit or 0.0, gate.up_limit or 0.0
        options = gate.gated, *limits, CLAMPS.index(gate.clamp), weighted
    native.launch(
        "fused_moe",
        *(out, x.new_empty(size, dtype=torch.uint8), layouts.for_packets(x)),
        *(w13.data, w13.scales, w13_bias, w2.data, w2.scales, w2_bias),
        *(weights.contiguous(), ids.contiguous(), expert_map, gate.activation, *mixed_weights),
        *options,
    )


GEMM = Kernel(run_groups, _unsupported)
BATCHED_GEMM = Kernel(_run_batch, _batch_unsupported)
MOE = Kernel(run_layer, _moe_unsupported)
