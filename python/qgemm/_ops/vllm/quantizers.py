"""vLLM's plain quantizer ops, which write codes and scales into the caller's tensors."""

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._core import checks, limits
from qgemm._core.formats import FORMATS, SMALLEST_NORMAL, Block, Format, ScaleRule
from qgemm._core.operand import Operand
from qgemm._core.problems import Glu, Norm, Quantize
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, outputs
from qgemm._ops.library import op

_FP8, _INT8 = FORMATS["fp8"], FORMATS["int8"]

# vLLM's least scales, kept so that the codes are the same as its own.
FP8_TOKEN_RULE = _FP8.rule._replace(least_scale=1 / (448 * 512))
_LEAST_UE8M0_SCALE = 1e-10


@op(
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, "
    "int[]? group_shape=None) -> ()",
    starts_in_cpp=True,
)
def static_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, group_shape: list[int] | None = None
) -> None:
    x = checked_input(input, "result", result, _FP8)
    checks.dtype("scale", scale, checks.FLOAT32)
    block, grid = _static_blocks(x, scale, group_shape)
    outputs.check_writable({"result": result}, input=input, scale=scale)
    if block is None:
        format, scale = _FP8.with_one_scale(), scale.flatten()
    else:
        format, scale = _FP8.with_block(block), scale.reshape(grid)
    run("static_scaled_fp8_quant", result, scale, x, format, format.rule, static=True)


@op(
    "static_scaled_int8_quant(Tensor! result, Tensor input, Tensor scale, Tensor? azp=None) -> ()",
    starts_in_cpp=True,
)
def static_scaled_int8_quant(
    result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> None:
    x = checked_input(input, "result", result, _INT8)
    scale = checks.scalar("scale", scale, checks.FLOAT32)
    azp = None if azp is None else checks.scalar("azp", azp, checks.INT32)
    outputs.check_writable({"result": result}, input=input, scale=scale, azp=azp)
    format = _INT8.with_one_scale()
    run("static_scaled_int8_quant", result, scale, x, format, format.rule, azp, static=True)


@op(
    "dynamic_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale) -> ()",
    starts_in_cpp=True,
)
def dynamic_scaled_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    x = checked_input(input, "result", result, _FP8)
    checks.dtype("scale", scale, checks.FLOAT32)
    if not scale.numel():
        raise checks.bad_shape("scale", scale, "at least one element")
    first = scale.as_strided((1,), (1,))
    outputs.check_writable({"result": result, "scale": first}, input=input)
    run("dynamic_scaled_fp8_quant", result, first, x, _FP8.with_one_scale(), _FP8.rule)


@op(
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, "
    "Tensor? scale_ub=None) -> ()",
    starts_in_cpp=True,
)
def dynamic_per_token_scaled_fp8_quant(
    result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None = None
) -> None:
    x = checked_input(input, "result", result, _FP8)
    check_per_token("scale", scale, checks.FLOAT32, input)
    scale_ub = None if scale_ub is None else checks.scalar("scale_ub", scale_ub, checks.FLOAT32)
    outputs.check_writable({"result": result, "scale": scale}, input=input, scale_ub=scale_ub)
    name = "dynamic_per_token_scaled_fp8_quant"
    run(name, result, scale, x, _FP8, FP8_TOKEN_RULE, scale_ub=scale_ub)


@op(
    "dynamic_scaled_int8_quant(Tensor! result, Tensor input, Tensor! scale, "
    "Tensor!? azp=None) -> ()",
    starts_in_cpp=True,
)
def dynamic_scaled_int8_quant(
    result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> None:
    x = checked_input(input, "result", result, _INT8)
    check_per_token("scale", scale, checks.FLOAT32, input)
    if azp is not None:
        check_per_token("azp", azp, checks.INT32, input)
    outputs.check_writable({"result": result, "scale": scale, "azp": azp}, input=input)
    format = _INT8 if azp is None else _INT8.with_zero_points()
    run("dynamic_scaled_int8_quant", result, scale, x, format, format.rule, azp)


@op(
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, "
    "float eps, float fp8_min, float fp8_max, bool scale_ue8m0, "
    "bool dummy_is_scale_transposed=False, bool dummy_is_tma_aligned=False) -> ()",
    starts_in_cpp=True,
)
def per_token_group_fp8_quant(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
    *layout_hints: bool,
) -> None:
    """The strides of `output_s` say all that the layout hints would."""
    rule = _group_rule(eps, fp8_min, fp8_max, scale_ue8m0)
    _in_groups("per_token_group_fp8_quant", input, output_q, output_s, group_size, _FP8, rule)


@op(
    "per_token_group_quant_int8(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, "
    "float eps, float int8_min, float int8_max) -> ()",
    starts_in_cpp=True,
)
def per_token_group_quant_int8(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    int8_min: float,
    int8_max: float,
) -> None:
    """As vLLM's does, it rounds toward zero."""
    arguments.epsilon("eps", eps)
    if not 1 <= int8_max <= _INT8.rule.highest:
        raise ValueError(f"int8_max is {int8_max}. It must be from 1 to 127.")
    if not _INT8.rule.lowest <= int8_min <= -int8_max:
        raise ValueError(f"int8_min is {int8_min}. It must be from -128 to {-int8_max}.")
    rule = ScaleRule(int8_min, int8_max, eps, truncates=True)
    _in_groups("per_token_group_quant_int8", input, output_q, output_s, group_size, _INT8, rule)


def _in_groups(
    name: str,
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    size: int,
    format: Format,
    rule: ScaleRule,
) -> None:
    x = checked_input(input, "output_q", output_q, format)
    if size < 1:
        raise ValueError(f"group_size is {size}. It must be 1 or more.")
    check_per_group("output_s", output_s, input, x.shape[1], size)
    outputs.check_writable({"output_q": output_q, "output_s": output_s}, input=input)
    run(name, output_q, output_s, x, format.with_block((1, max(min(size, x.shape[1]), 1))), rule)


def check_per_group(name: str, scales: Tensor, input: Tensor, k: int, size: int) -> None:
    checks.dtype(name, scales, checks.FLOAT32)
    shape = (*input.shape[:-1], ceil_div(k, size))
    if not _has_room(scales, input.shape[:-1].numel(), shape[-1]):
        raise checks.bad_shape(name, scales, f"shape {shape}, with group_size {size}", input=input)
    limits.entries(name, shape)


def run(
    name: str,
    result: Tensor,
    scales: Tensor,
    x: Tensor,
    format: Format,
    rule: ScaleRule,
    azp: Tensor | None = None,
    scale_ub: Tensor | None = None,
    static: bool = False,
    prologue: Norm | Glu | None = None,
) -> None:
    """The outputs may have any rank, and more rows than `x`, which are left as they are."""
    dispatcher, m, k = _backends.select(name, x.device), len(x), result.shape[-1]
    written = []

    def rows(output: Tensor, columns: int) -> Tensor:
        written.append((output, matrix := outputs.as_matrix(output, columns)))
        return matrix[:m]

    if format.granularity == "row":
        scales, azp = rows(scales, 1)[:, 0], None if azp is None else rows(azp, 1)[:, 0]
    elif format.block is not None and not static:
        scales = rows(scales, max(format.scale_shape((m, k))[1], 1))
    if m and k:
        target = Operand(format, rows(result, k), scales, k, azp)
        if isinstance(prologue, Norm) and prologue.residual is not None:
            prologue = prologue._replace(residual=rows(prologue.residual, k))
        dispatcher.run(Quantize(x, target, rule, static, scale_ub, prologue=prologue))
    elif not static:
        scales.fill_(rule.least_scale)
        if azp is not None:
            azp.zero_()
    for output, matrix in written:
        outputs.write_back(output, matrix)


def checked_input(
    input: Tensor, codes_name: str, codes: Tensor, format: Format, gated: bool = False
) -> Tensor:
    """`input` as a matrix, once it is known that `codes` can take it."""
    checks.dtype("input", input, checks.FLOATS)
    checks.dtype(codes_name, codes, (format.dtype,))
    if input.dim() < 2:
        raise checks.bad_shape("input", input, "rank 2 or more: (..., M, K)")
    m, width = limits.matrix("input", input.shape)
    k = arguments.gate_width("input", input) if gated else width
    if not _has_room(codes, m, k):
        raise checks.bad_shape(codes_name, codes, f"{m} or more rows of {k}", input=input)
    return input.reshape(m, width)


def _has_room(tensor: Tensor, rows: int, columns: int) -> bool:
    return tensor.dim() >= 2 and tensor.shape[-1] == columns and tensor.shape[:-1].numel() >= rows


def check_per_token(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], input: Tensor
) -> None:
    checks.dtype(name, tensor, dtypes)
    tokens = input.shape[:-1]
    m = tokens.numel()
    is_column = tensor.dim() < 2 or tensor.shape[-1] == 1
    if not (is_column and tensor.numel() >= m) and tensor.shape != tokens:
        raise checks.bad_shape(name, tensor, f"shape ({m}, 1) or ({m},), or more rows", input=input)


def _group_rule(eps: float, fp8_min: float, fp8_max: float, scale_ue8m0: bool) -> ScaleRule:
    arguments.epsilon("eps", eps)
    if not _FP8.rule.lowest <= fp8_min <= 0:
        raise ValueError(f"fp8_min is {fp8_min}. It must be from -448 to 0.")
    if not 0 < fp8_max <= _FP8.rule.highest:
        raise ValueError(f"fp8_max is {fp8_max}. It must be above 0 and at most 448.")
    least_scale = _LEAST_UE8M0_SCALE if scale_ue8m0 else SMALLEST_NORMAL
    return ScaleRule(fp8_min, fp8_max, eps, least_scale, power_of_two=scale_ue8m0)


def _static_blocks(
    x: Tensor, scale: Tensor, group_shape: list[int] | None
) -> tuple[Block | None, tuple[int, int]]:
    """The block that each scale covers, or None for all of `x`, and their count down and across."""
    m, k = x.shape
    if group_shape is not None and (
        len(group_shape) != 2 or any(size < 1 and size != -1 for size in group_shape)
    ):
        raise ValueError(
            f"group_shape is {tuple(group_shape)}. It must be (rows, columns), each either "
            "positive or -1 for the whole axis."
        )
    if not x.numel() or scale.numel() == 1:
        return None, (1, 1)
    if group_shape is None:
        if scale.dim() != 2 or not scale.numel() or m % scale.shape[0] or k % scale.shape[1]:
            wanted = f"one element, a shape (R, C) that divides ({m}, {k}), or a group_shape"
            raise checks.bad_shape("scale", scale, wanted)
        down, across = scale.shape
        return (m // down, k // across), (down, across)

    rows = m if group_shape[0] == -1 else group_shape[0]
    columns = k if group_shape[1] == -1 else group_shape[1]
    if m % rows or k % columns:
        raise ValueError(f"group_shape is {tuple(group_shape)}. It must divide input's ({m}, {k}).")
    grid = (m // rows, k // columns)
    if scale.shape != grid and not (1 in grid and scale.shape == (max(grid),)):
        wanted = f"shape {grid}, since group_shape is {tuple(group_shape)} and input is ({m}, {k})"
        raise checks.bad_shape("scale", scale, wanted)
    return (rows, columns), grid
