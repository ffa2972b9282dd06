"""The quantizer that starts with a norm or a gate. A program takes a run of one row.

A run is whole where a sum or a scale spans the row, and is then read again, from cache, for each.
The tile depends on K alone, so without a given order a token's sum is the same in any batch.
"""

import torch
import triton
import triton.language as tl

from qgemm._backends.triton.formats.encode import encode
from qgemm._backends.triton.gemm.activations import activate
from qgemm._backends.triton.quantize.scales import magnitude_bits, symmetric_scale
from qgemm._backends.triton.runtime.launch import launch, power_of_two
from qgemm._core.problems import Glu, Norm, Quantize, SumOrder
from qgemm._core.sizes import ceil_div

_LEAST_COLUMNS, _MOST_COLUMNS = 256, 4096
_WARP_COLUMNS = 512  # 16 values a thread


def run(problem: Quantize) -> None:
    x, (format, codes, scales, k, *_), rule, static, scale_ub = problem[:5]
    prologue = problem.prologue
    norm = prologue if isinstance(prologue, Norm) else Norm(x, 0.0)
    gate = prologue if isinstance(prologue, Glu) else None
    columns = min(max(power_of_two(k), _LEAST_COLUMNS), _MOST_COLUMNS)
    scaling = "static" if static else format.granularity
    across = ceil_div(k, columns) if gate and scaling != "row" else 1
    width, threads, paired = norm.order or SumOrder(0, 0)
    codes = codes if scales is None else codes.view(torch.int8)
    launch(
        fused_codes,
        len(x) * across,
        *(x, norm.addend, *x.stride(), k, across, codes, *codes.stride()),
        *(scales, *(*(() if scales is None else scales.stride()), 0, 0)[:2], scale_ub),
        *(rule.lowest, rule.highest, rule.least_amax, rule.least_scale),
        *((None, 0) if gate else (norm.weight, norm.weight.stride(0))),
        *(norm.residual, *((0, 0) if norm.residual is None else norm.residual.stride()), norm.eps),
        GATE=gate and gate.activation,
        ROUNDS_SUM=norm.rounds_sum and norm.residual is not None,
        ROUNDS_FACTOR=gate.rounds if gate else norm.rounds_normal,
        ROUNDS_RESULT=gate.rounds if gate else norm.rounds_result,
        WIDTH=width,
        THREADS=threads and min(threads, max(power_of_two(k // width), 32)),
        PAIRED=paired,
        SCALING=scaling,
        BY_RECIPROCAL=format.by_reciprocal,
        FRACTION_BITS=format.element.fraction_bits if scaling else 0,
        GROUP=format.block[1] if format.block else columns,
        COLUMNS=columns,
        num_warps=max(columns // _WARP_COLUMNS, 1),
    )


@triton.jit
def _load(row: tl.tensor, right: tl.tensor, columns: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.load(row + columns * right, mask=columns < k, other=0.0).to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    if ROUNDS:
        values = values.to(like.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _sum(
    x: tl.tensor,
    addend: tl.tensor,
    x_right: tl.tensor,
    residual: tl.tensor,
    residual_right: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    ROUNDS_SUM: tl.constexpr,
) -> tl.tensor:
    values = _load(x, x_right, columns, k)
    if addend is not None:
        values += _load(addend, x_right, columns, k)
    if residual is not None:
        values += _load(residual, residual_right, columns, k)
        values = _rounded(values, residual, ROUNDS_SUM)
    return values


@triton.jit
def _squares_in_order(
    x: tl.tensor,
    x_right: tl.tensor,
    residual: tl.tensor,
    residual_right: tl.tensor,
    k: tl.tensor,
    ROUNDS_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """The row's sum of squares, in the `SumOrder` of the last three."""
    runs = tl.arange(0, THREADS).to(tl.int64) * WIDTH
    sums = tl.zeros([THREADS], tl.float32)
    for start in range(0, k, THREADS * WIDTH):
        pairs = tl.zeros([THREADS], tl.float32)
        for j in tl.static_range(0, WIDTH, 2 if PAIRED else 1):
            columns = start + runs + j
            a = _sum(x, None, x_right, residual, residual_right, columns, k, ROUNDS_SUM)
            if PAIRED:
                b = _sum(x, None, x_right, residual, residual_right, columns + 1, k, ROUNDS_SUM)
                pairs += tl.fma(a, a, b * b)
            else:
                sums = tl.fma(a, a, sums)
        sums += pairs
    for level in tl.static_range(1, 6):
        sums = tl.sum(tl.reshape(sums, [THREADS >> level, 2]), 1)
    total = 0.0
    for index in tl.static_range(THREADS // 32):
        total += _element(sums, index, THREADS // 32)
    return total


@triton.jit
def _element(values: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One of up to 32 values. Calls share their splits, while a masked sum takes barriers."""
    for bit in tl.static_range(5):
        if (COUNT >> bit) > 1:
            even, odd = tl.split(tl.reshape(values, [COUNT >> (bit + 1), 2]))
            values = odd if (INDEX >> bit) % 2 == 1 else even
    return tl.sum(values)


@triton.jit
def _divided(values: tl.tensor, scale: tl.tensor, BY_RECIPROCAL: tl.constexpr) -> tl.tensor:
    return values * tl.div_rn(1.0, scale) if BY_RECIPROCAL else tl.div_rn(values, scale)


@triton.jit
def _values(
    first: tl.tensor,
    x: tl.tensor,
    x_right: tl.tensor,
    weight: tl.tensor,
    weight_right: tl.tensor,
    factor: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    GATE: tl.constexpr,
    ROUNDS_FACTOR: tl.constexpr,
    ROUNDS_RESULT: tl.constexpr,
) -> tl.tensor:
    """From the gates, or from the sums and their norm's `factor`. Past the row's end they are 0."""
    if GATE is None:
        values = _rounded(first * factor, x, ROUNDS_FACTOR)
        values *= _load(weight, weight_right, columns, k)
    else:
        up = _load(x + tl.cast(k, tl.int64) * x_right, x_right, columns, k)
        if ROUNDS_FACTOR:
            values = _rounded(activate(first, None, GATE), x, True) * up
        else:
            values = activate(first, up, GATE)
    return tl.where(columns < k, _rounded(values, x, ROUNDS_RESULT), 0.0)


@triton.jit(
    do_not_specialize=["across", "scales", "scales_down", "scales_right", "first_program"],
    do_not_specialize_on_alignment=["scale_ub"],
)
def fused_codes(
    x: tl.tensor,
    addend: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    scale_ub: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    least_amax: tl.tensor,
    least_scale: tl.tensor,
    weight: tl.tensor,
    weight_right: tl.tensor,
    residual: tl.tensor,
    residual_down: tl.tensor,
    residual_right: tl.tensor,
    eps: tl.tensor,
    first_program: tl.tensor,
    GATE: tl.constexpr,
    ROUNDS_SUM: tl.constexpr,
    ROUNDS_FACTOR: tl.constexpr,
    ROUNDS_RESULT: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
    PAIRED: tl.constexpr,
    SCALING: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """SCALING is "row", "block", "static", or None for values that are stored as they are."""
    program = first_program + tl.program_id(0)
    row = (program // across).to(tl.int64)
    groups = tl.arange(0, COLUMNS // GROUP).to(tl.int64)[:, None]
    places = groups * GROUP + tl.arange(0, GROUP)[None, :]
    x += row * x_down
    codes += row * codes_down
    if addend is not None:
        addend += row * x_down
    if residual is not None:
        residual += row * residual_down

    factor = 1.0
    if GATE is None:
        if THREADS:
            row_squares = _squares_in_order(
                x, x_right, residual, residual_right, k, ROUNDS_SUM, WIDTH, THREADS, PAIRED
            )
        else:
            squares = tl.zeros(places.shape, tl.float32)
            for start in range(0, k, COLUMNS):
                columns = start + places
                first = _sum(x, addend, x_right, residual, residual_right, columns, k, ROUNDS_SUM)
                squares += first * first
            row_squares = tl.sum(tl.sum(squares, 1))
        factor = tl.rsqrt(tl.div_rn(row_squares, tl.cast(k, tl.float32)) + eps)

    if SCALING == "row":
        bits = tl.zeros(places.shape, tl.int32)
        for start in range(0, k, COLUMNS):
            columns = start + places
            first = _sum(x, addend, x_right, residual, residual_right, columns, k, ROUNDS_SUM)
            values = _values(
                first, x, x_right, weight, weight_right, factor, columns, k,
                GATE, ROUNDS_FACTOR, ROUNDS_RESULT,
            )  # fmt: skip
            bits = tl.maximum(bits, magnitude_bits(values))
        row_amax = tl.max(bits).to(tl.float32, bitcast=True)
        row_scale = symmetric_scale(row_amax, scale_ub, highest, least_amax, least_scale, False)
        tl.store(scales + row * scales_down, row_scale)

    for step in range(program % across, tl.cdiv(k, COLUMNS), across):
        columns = tl.cast(step, tl.int64) * COLUMNS + places
        first = _sum(x, addend, x_right, residual, residual_right, columns, k, ROUNDS_SUM)
        if residual is not None:
            tl.debug_barrier()  # several warps may read one element
            total = first.to(residual.dtype.element_ty)
            tl.store(residual + columns * residual_right, total, mask=columns < k)
        values = _values(
            first, x, x_right, weight, weight_right, factor, columns, k,
            GATE, ROUNDS_FACTOR, ROUNDS_RESULT,
        )  # fmt: skip
        if SCALING == "row":
            values = _divided(values, row_scale, BY_RECIPROCAL)
        elif SCALING == "block":
            amax = tl.max(magnitude_bits(values), 1, keep_dims=True).to(tl.float32, bitcast=True)
            scale = symmetric_scale(amax, scale_ub, highest, least_amax, least_scale, False)
            group = step * (COLUMNS // GROUP) + groups
            addresses = scales + row * scales_down + group * scales_right
            tl.store(addresses, scale, mask=group * GROUP < k)
            values = _divided(values, scale, BY_RECIPROCAL)
        elif SCALING == "static":
            values = _divided(values, tl.load(scales), True)
        if SCALING is not None:
            values = encode(values, 0.0, lowest, highest, FRACTION_BITS)
        tl.store(codes + columns * codes_right, values.to(codes.dtype.element_ty), mask=columns < k)
