"""GEMMs and the MoE layer on the mixed-input mainloop: with prepacked weights, or plain MX ones."""

import torch
from torch import Tensor

from qgemm._backends.hopper import grouped, layouts, native
from qgemm._core.formats import FORMATS, MX_BLOCK, Format
from qgemm._core.operand import Operand
from qgemm._core.prepacking import Layout
from qgemm._core.problems import Gemm, Kernel, Moe

_OTHER_FORMATS = "the native mixed-input kernels take prepacked weights, and MX ones"


def _takes(tokens: Format | None, weights: Format) -> bool:
    """`tokens` is None for 16-bit ones."""
    if weights.prepacked is None:
        return weights.is_mx and (tokens is None or tokens.is_mx)
    return tokens == (FORMATS["fp8"] if weights.prepacked.fp8_tokens else None)


def _layout(weights: Format) -> Layout:
    return weights.prepacked or Layout(weights.element.name, MX_BLOCK, False)


def _scales(operand: Operand) -> Tensor | None:
    scales = operand.scales
    if scales is not None and (
        operand.format.prepacked or (operand.format.is_mx and scales.stride(-1) != 1)
    ):
        return scales.contiguous()
    return scales


def _unsupported(problem: Gemm) -> str | None:
    out, a, b, epilogue, _, _ = problem
    if not (a.k and _takes(None if a.format.element.bits == 16 else a.format, b.format)):
        return _OTHER_FORMATS
    accumulates = epilogue.residual is out and epilogue.beta == 1
    if not (epilogue.residual is None or accumulates):
        return "the native mixed-input kernels add no residual but their output"
    return native.lacks(epilogue.activation, False)


def _run(problem: Gemm) -> None:
    out, a, b, epilogue, _, _ = problem
    element, group, _ = _layout(b.format)
    accumulates, workspace = epilogue.residual is not None, None
    target = out.new_empty(out.shape, dtype=torch.float32) if accumulates else layouts.writable(out)
    if b.format.prepacked is None:
        size = native.ask("staging_workspace", *out.shape, a.k)
        workspace = out.new_empty(size, dtype=torch.uint8)
    native.launch(
        "mixed_mm",
        *(target, workspace, layouts.for_tma(a.data), _scales(a), a.format.element.name),
        *(layouts.for_tma(b.data), _scales(b), b.global_scale, epilogue.bias, epilogue.activation),
        *(element, group, a.k),
    )
    if target is not out:
        out.add_(target) if accumulates else out.copy_(target)


def _moe_unsupported(problem: Moe) -> str | None:
    tokens, w13, w2 = problem.x_format, problem.w13, problem.w2
    if not _takes(tokens, w13.format) or (tokens is not None and tokens.is_mx):
        return "the native layer takes MX experts only by 16-bit tokens, unless they are prepacked"
    return (
        grouped.stack_obstacle(w13) or grouped.stack_obstacle(w2) or grouped.layer_obstacle(problem)
    )


def _run_moe(problem: Moe) -> None:
    w13, w2 = (each._replace(scales=_scales(each)) for each in (problem.w13, problem.w2))
    element, group, fp8_tokens = _layout(w13.format)
    grouped.run_layer(
        problem._replace(w13=w13, w2=w2),
        (not fp8_tokens, w13.format.prepacked is None),
        (w13.global_scale, w2.global_scale, element, group, _layout(w2.format).group, fp8_tokens),
    )


GEMM = Kernel(_run, _unsupported)
MOE = Kernel(_run_moe, _moe_unsupported)
