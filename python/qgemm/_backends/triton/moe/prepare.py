"""What comes before a product of the MoE layer, in one launch: codes, and each choice's expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.activations import RULES, empty_codes
from qgemm._backends.encodings import PACKED_E2M1
from qgemm._backends.protocol import BLOCK, Projection, ceil_div
from qgemm._backends.triton.formats.codes import encode
from qgemm._backends.triton.gemm.schedule import write_slots
from qgemm._backends.triton.quantize.scales import magnitude_bits, symmetric_scale
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import adjacent_columns, launch, power_of_two

_ELEMENTS = 2048  # that a program quantizes, unless one row has more
_WIDEST = 8192  # columns that a program holds at once; it reads the rest of a row twice
_CHOICES = tl.constexpr(256)  # that a program looks up


class Choices(NamedTuple):
    """The router's choices, and the flat tensors that `prepare` fills with what they mean."""

    topk_ids: Tensor
    expert_map: Tensor | None
    local_experts: int
    served: Tensor  # int8: whether a local expert was named
    indices: Tensor  # int32: that expert, or -1; with a `table`, the choice's own index
    table: Tensor | None  # a schedule with a slot for each choice


def prepare(
    x: Tensor, projection: Projection, choices: Choices | None = None
) -> tuple[Tensor, Tensor | None]:
    """Look up `choices`, and return `x` and its scales as the product with `projection` wants."""
    (m, k), x = x.shape, adjacent_columns(x)
    if projection.scales is None or projection.weight.dtype == PACKED_E2M1:
        if choices is not None:
            _launch(x, (None, 0, None, 0, 0, 0, 0.0, 0.0, 0.0), 0, choices, ROWS=1, COLUMNS=1)
        return x, None
    codes, scales, width = empty_codes(projection, m, k)
    rule, across = RULES[codes.dtype], scales.shape[1]
    columns = min(max(power_of_two(width), BLOCK), _WIDEST)
    rows = max(_ELEMENTS // columns, 1)
    by_bits = codes.dtype == torch.int8 or not traits.of(x.device).fp8
    target = (codes.view(torch.int8) if by_bits else codes, codes.stride(0), scales)
    _launch(
        x,
        (*target, scales.stride(0), across, width, rule.lowest, rule.highest, rule.least_scale),
        ceil_div(m, rows) * across,
        choices,
        FRACTION_BITS=0 if codes.dtype == torch.int8 else 3,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if columns > _ELEMENTS else 4,
    )
    return codes, scales


def _launch(
    x: Tensor,
    quantizing: tuple[object, ...],
    quantizers: int,
    choices: Choices | None,
    **constants: int,
) -> None:
    routing: tuple[object, ...] = (None, 0, None, 0, 0, None, None, None)
    programs = quantizers
    if choices is not None:
        ids, expert_map, count, *outputs = choices
        known = count if expert_map is None else len(expert_map)
        expert_map = None if expert_map is None else expert_map.contiguous()
        routing = (ids.contiguous(), ids.numel(), expert_map, known, count, *outputs)
        programs += ceil_div(ids.numel(), _CHOICES.value)
    launch(
        prepare_moe,
        programs,
        x,
        x.stride(0),
        *x.shape,
        *quantizing,
        quantizers,
        *routing,
        **constants,
    )


@triton.jit
def _store_codes(
    codes: tl.tensor,
    scaled: tl.tensor,
    inside: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    FRACTION_BITS: tl.constexpr,
) -> None:
    if codes.dtype.element_ty == tl.int8:
        encoded = encode(scaled, 0.0, lowest, highest, FRACTION_BITS)
    else:
        encoded = scaled.to(codes.dtype.element_ty)
    tl.store(codes, encoded, mask=inside)


@triton.jit(
    do_not_specialize=[
        *("m", "scales_stride", "across", "quantizers", "choices", "known", "count"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["ids", "expert_map"],
)
def prepare_moe(
    x: tl.tensor,
    x_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    codes: tl.tensor,
    codes_stride: tl.tensor,
    scales: tl.tensor,
    scales_stride: tl.tensor,
    across: tl.tensor,
    width: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    quantizers: tl.tensor,
    ids: tl.tensor,
    choices: tl.tensor,
    expert_map: tl.tensor,
    known: tl.tensor,
    count: tl.tensor,
    served: tl.tensor,
    indices: tl.tensor,
    table: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FRACTION_BITS: tl.constexpr = 0,
) -> None:
    """The first `quantizers` programs each take ROWS runs of `width` values, which share a scale.

    The others look up choices. Only ids below `known` can name an expert.
    """
    program = first_program + tl.program_id(0)
    if program < quantizers:
        if codes is not None:
            rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
            run = program % across
            columns = run * width + tl.arange(0, COLUMNS)[None, :]
            x_tile, codes_tile = (
                x + rows * x_stride + columns,
                codes + rows * codes_stride + columns,
            )
            inside = (rows < m) & (columns < k)
            values = tl.load(x_tile, mask=inside, other=0.0).to(tl.float32)
            amax_bits = tl.max(magnitude_bits(values), 1, keep_dims=True)
            for skip in range(COLUMNS, width, COLUMNS):
                more = tl.load(x_tile + skip, mask=inside & (columns < k - skip), other=0.0)
                amax_bits = tl.maximum(
                    amax_bits, tl.max(magnitude_bits(more.to(tl.float32)), 1)[:, None]
                )
            amax = amax_bits.to(tl.float32, bitcast=True)
            scale = symmetric_scale(amax, None, highest, 0.0, least_scale, False)
            tl.store(scales + rows * scales_stride + run, scale, mask=rows < m)
            inverse = tl.div_rn(1.0, scale)
            _store_codes(codes_tile, values * inverse, inside, lowest, highest, FRACTION_BITS)
            for skip in range(COLUMNS, width, COLUMNS):
                within = inside & (columns < k - skip)
                scaled = tl.load(x_tile + skip, mask=within, other=0.0).to(tl.float32) * inverse
                _store_codes(codes_tile + skip, scaled, within, lowest, highest, FRACTION_BITS)
    elif ids is not None:
        choice = (program - quantizers) * _CHOICES + tl.arange(0, _CHOICES)
        listed = choice < choices
        expert = tl.load(ids + choice, mask=listed, other=-1)
        local = (expert >= 0) & (expert < known)
        if expert_map is not None:
            expert = tl.load(expert_map + expert, mask=local, other=-1)
            local = (expert >= 0) & (expert < count)
        expert = tl.where(local, expert, -1).to(tl.int32)
        tl.store(served + choice, local.to(tl.int8), mask=listed)
        tl.store(indices + choice, expert if table is None else choice, mask=listed)
        if table is not None:
            write_slots(table, choice, expert, choice, choice + local.to(tl.int32), listed)
