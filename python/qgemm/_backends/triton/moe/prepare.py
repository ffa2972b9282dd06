"""What comes before a GEMM of the MoE layer, in one launch: codes, and each choice's expert."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm.schedule import write_slots
from qgemm._backends.triton.quantize.rowwise_kernels import quantize_rows
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import adjacent_columns, launch, power_of_two
from qgemm._core.formats import BLOCK, Format
from qgemm._core.operand import Operand
from qgemm._core.sizes import ceil_div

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


def prepare(x: Tensor, format: Format | None, choices: Choices | None = None) -> Operand:
    """Look up `choices`, and return `x` in `format`, or as it is."""
    (m, k), x = x.shape, adjacent_columns(x)
    operand = Operand.plain(x) if format is None else Operand.empty(format, m, k, x.device)
    quantizers, constants = 0, {"ROWS": 1, "COLUMNS": 1}
    quantizing: tuple[Any, ...] = (None,) * 10
    if format is not None and (scales := operand.scales) is not None:
        width, rule = k if format.block is None else format.block[1], format.rule
        columns, across = min(max(power_of_two(width), BLOCK), _WIDEST), ceil_div(k, width)
        rows = max(_ELEMENTS // columns, 1)
        quantizers = ceil_div(m, rows) * across
        codes = formats.loadable(operand.data, traits.of(x.device).fp8)
        quantizing = (codes, codes.stride(0), scales, scales.stride(0), scales.stride(-1))
        quantizing += (across, width, rule.lowest, rule.highest, rule.least_scale)
        constants = {
            "ROWS": rows,
            "COLUMNS": columns,
            "FRACTION_BITS": format.element.fraction_bits,
            "POWER_OF_TWO": rule.power_of_two,
            "num_warps": 8 if columns > _ELEMENTS else 4,
        }
    programs = quantizers
    routing: tuple[Any, ...] = (None,) * 8
    if choices is not None:
        ids, expert_map, count, *outputs = choices
        known = count if expert_map is None else len(expert_map)
        expert_map = None if expert_map is None else expert_map.contiguous()
        routing = (ids.contiguous(), ids.numel(), expert_map, known, count, *outputs)
        programs += ceil_div(ids.numel(), _CHOICES.value)
    if programs:
        arguments = x, x.stride(0), m, k, *quantizing, quantizers, *routing
        launch(prepare_moe, programs, *arguments, **constants)
    return operand


@triton.jit(
    do_not_specialize=[
        *("m", "scales_right", "across", "quantizers", "choices", "known", "count"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["ids", "expert_map"],
)
def prepare_moe(
    x: tl.tensor,
    x_down: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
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
    POWER_OF_TWO: tl.constexpr = False,
) -> None:
    """The first `quantizers` programs quantize, and the others look up choices.

    Only ids below `known` can name an expert.
    """
    program = first_program + tl.program_id(0)
    if program < quantizers:
        if codes is not None:
            quantize_rows(
                program, across, x, x_down, 1, m, k, width, codes, codes_down, 1,
                scales, scales_down, scales_right, lowest, highest, 0.0, least_scale,
                FRACTION_BITS, POWER_OF_TWO, ROWS, COLUMNS, BY_RECIPROCAL=True,
            )  # fmt: skip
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
